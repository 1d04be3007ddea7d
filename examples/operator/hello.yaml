apiVersion: example.com/v1
kind: Website
metadata: {name: hello}
spec: {html: Hello, replicas: 2}
