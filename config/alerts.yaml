# Prometheus alert rules. List this file under `rule_files`, and tune the delays to your fleet.
groups:
  - name: cachewatch
    rules:
      - alert: CachewatchDown
        # Change "cachewatch" to the name of your scrape job.
        expr: up{job="cachewatch"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "cachewatch at {{ $labels.instance }} cannot be scraped"
      - alert: CachewatchNotReady
        expr: cachewatch_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "cachewatch at {{ $labels.instance }} is not ready; /readyz?verbose says why"
      - alert: CachewatchFeedsNotLive
        expr: sum without (state) (cachewatch_feeds{state!="live"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Source {{ $labels.source }} has feeds that are not live; /v1/sources says why"
      - alert: CachewatchUndecodableEntities
        expr: cachewatch_undecodable_entities > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Source {{ $labels.source }} sends entities that cannot be decoded; /v1/sources names them"
      - alert: CachewatchHistoryHasGaps
        # The counter catches short gaps that come again and again, and the lag a disk that hangs.
        expr: >
          cachewatch_history_recording == 0 or cachewatch_history_lag_seconds > 60
          or increase(cachewatch_history_gaps_total[15m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "History at {{ $labels.instance }} is missing changes; its log says why"

  # These go on firing while a model is stale: an outage of the controller mends nothing.
  - name: juju
    rules:
      - alert: JujuModelRed
        expr: cachewatch_juju_model_status{status="red"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Model {{ $labels.model }} has a unit or machine that has failed, or is lost or down"
      - alert: JujuModelStale
        expr: cachewatch_juju_model_stale == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "What is known of model {{ $labels.model }} is out of date"
      # Without the status, so that going from one failure to another does not start the delay again.
      - alert: JujuUnitFailed
        expr: max without (status) (cachewatch_juju_unit_trouble{status!="blocked"}) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Unit {{ $labels.unit }} in {{ $labels.model }} has failed or is lost"
      - alert: JujuMachineFailed
        expr: max without (status) (cachewatch_juju_machine_trouble) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Machine {{ $labels.machine }} in {{ $labels.model }} has failed or is down"
      - alert: JujuTroublesLeftOut
        expr: cachewatch_juju_troubles_left_out > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} more units and machines in {{ $labels.model }} are in trouble"
      - alert: JujuApplicationError
        # An application that sets its own status may stay active while one of its units is in error.
        expr: >
          max without (status) (
            cachewatch_juju_application_status{status="error"} or cachewatch_juju_application_units{status="error"}
          ) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Application {{ $labels.application }} in {{ $labels.model }} is in error"
      - alert: JujuApplicationBlocked
        expr: >
          max without (status) (
            cachewatch_juju_application_status{status="blocked"} or cachewatch_juju_application_units{status="blocked"}
          ) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Application {{ $labels.application }} in {{ $labels.model }} is blocked"
      - alert: JujuMachineNotStarted
        # Needs machine_metrics = true.
        expr: juju_machine_state == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Machine {{ $labels.hostname }} in {{ $labels.juju_model }} is not started"
