// Command informer follows all Pods with client-go's shared informer and its defaults, which ask for protobuf.
//
// It prints a line of JSON when it is set up, and starts at the first line of input. It prints another once it has
// synced, and one for each later line. The line "collect" first gives all garbage back to the system.
// With -events it starts at once, and prints only the type and the Pod of each event.
package main

import (
	"bufio"
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"os"
	"runtime/debug"
	"sync/atomic"

	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/clientcmd"
)

func main() {
	kubeconfig := flag.String("kubeconfig", "", "the path of a kubeconfig")
	server := flag.String("server", "", "the server's URL, in place of the kubeconfig's")
	namespace := flag.String("namespace", "", "follow only this namespace")
	events := flag.Bool("events", false, "print each event")
	flag.Parse()
	if *kubeconfig == "" && *server == "" {
		log.Fatal("expected -kubeconfig or -server")
	}
	config := must(clientcmd.BuildConfigFromFlags(*server, *kubeconfig))
	client := must(kubernetes.NewForConfig(config))
	factory := informers.NewSharedInformerFactoryWithOptions(client, 0, informers.WithNamespace(*namespace))
	pods := factory.Core().V1().Pods().Informer()
	if *events {
		show := func(event string, pod any) { fmt.Printf("%s\n", must(json.Marshal([]any{event, pod}))) }
		must(pods.AddEventHandler(cache.ResourceEventHandlerFuncs{
			AddFunc:    func(pod any) { show("ADDED", pod) },
			UpdateFunc: func(_, pod any) { show("MODIFIED", pod) },
			DeleteFunc: func(pod any) { show("DELETED", pod) },
		}))
		pods.Run(nil)
	}
	var changes atomic.Int64
	must(pods.AddEventHandler(cache.ResourceEventHandlerFuncs{UpdateFunc: func(_, _ any) { changes.Add(1) }}))
	report := func() {
		fmt.Printf("{\"pods\": %d, \"changes\": %d}\n", len(pods.GetStore().ListKeys()), changes.Load())
	}

	report()
	for input := bufio.NewScanner(os.Stdin); input.Scan(); report() {
		factory.Start(nil) // only the first call starts anything
		factory.WaitForCacheSync(nil)
		if input.Text() == "collect" {
			debug.FreeOSMemory()
		}
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
