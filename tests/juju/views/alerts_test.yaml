# For `promtool test rules`. In each case one series stays bad, and another is healthy or recovers in time.
rule_files: [../../../config/alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="cachewatch",instance="a"}', values: 0+0x20}
      - {series: 'up{job="other",instance="b"}', values: 0+0x20}
      - {series: 'cachewatch_ready{instance="b"}', values: 0+0x20}
      - {series: 'cachewatch_ready{instance="c"}', values: 0+0x2 1+0x17}
      - {series: 'cachewatch_feeds{source="prod",state="stale"}', values: 1+0x5 0+0x14}
      - {series: 'cachewatch_feeds{source="prod",state="syncing"}', values: 0+0x5 1+0x14}
      - {series: 'cachewatch_feeds{source="lab",state="live"}', values: 3+0x20}
      - {series: 'cachewatch_undecodable_entities{source="prod"}', values: 2+0x20}
      - {series: 'cachewatch_undecodable_entities{source="lab"}', values: 0+0x20}
      - {series: 'cachewatch_history_recording{instance="a"}', values: 0+0x20}
      - {series: 'cachewatch_history_recording{instance="b"}', values: 1+0x20}
      - {series: 'cachewatch_history_gaps_total{instance="b"}', values: 2+0x20}
      - {series: 'cachewatch_history_gaps_total{instance="c"}', values: 0+1x20}
      - {series: 'cachewatch_history_lag_seconds{instance="d"}', values: 0+60x20}
    alert_rule_test:
      - {eval_time: 4m, alertname: CachewatchNotReady, exp_alerts: []}
      - eval_time: 9m
        alertname: CachewatchHistoryHasGaps
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: History at a is missing changes; its log says why}
          - exp_labels: {severity: warning, instance: c}
            exp_annotations: {summary: History at c is missing changes; its log says why}
          - exp_labels: {severity: warning, instance: d}
            exp_annotations: {summary: History at d is missing changes; its log says why}
      - eval_time: 6m
        alertname: CachewatchDown
        exp_alerts:
          - exp_labels: {severity: critical, job: cachewatch, instance: a}
            exp_annotations: {summary: cachewatch at a cannot be scraped}
      - eval_time: 6m
        alertname: CachewatchNotReady
        exp_alerts:
          - exp_labels: {severity: critical, instance: b}
            exp_annotations: {summary: "cachewatch at b is not ready; /readyz?verbose says why"}
      - eval_time: 11m
        alertname: CachewatchFeedsNotLive
        exp_alerts:
          - exp_labels: {severity: warning, source: prod}
            exp_annotations: {summary: Source prod has feeds that are not live; /v1/sources says why}
      - eval_time: 16m
        alertname: CachewatchUndecodableEntities
        exp_alerts:
          - exp_labels: {severity: warning, source: prod}
            exp_annotations: {summary: Source prod sends entities that cannot be decoded; /v1/sources names them}

  - interval: 1m
    input_series:
      - {series: 'cachewatch_juju_model_status{model="shop",status="red"}', values: 1+0x40}
      - {series: 'cachewatch_juju_model_status{model="lab",status="red"}', values: 0+0x40}
      - {series: 'cachewatch_juju_model_status{model="lab",status="green"}', values: 1+0x40}
      - {series: 'cachewatch_juju_model_stale{model="shop"}', values: 1+0x40}
      - {series: 'cachewatch_juju_model_stale{model="lab"}', values: 1+0x3 0+0x36}
      - {series: 'cachewatch_juju_application_status{model="shop",application="web",status="active"}', values: 1+0x40}
      - {series: 'cachewatch_juju_application_units{model="shop",application="web",status="error"}', values: 2+0x40}
      - {series: 'cachewatch_juju_application_status{model="shop",application="db",status="blocked"}', values: 1+0x40}
      - {series: 'cachewatch_juju_application_units{model="shop",application="db",status="blocked"}', values: 3+0x40}
      - {series: 'cachewatch_juju_application_units{model="lab",application="db",status="error"}', values: 1+0x2 stale}
      - {series: 'juju_machine_state{hostname="one",juju_model="shop"}', values: 0+0x40}
      - {series: 'juju_machine_state{hostname="two",juju_model="shop"}', values: 1+0x40}
    alert_rule_test:
      - {eval_time: 29m, alertname: JujuApplicationBlocked, exp_alerts: []}
      - eval_time: 6m
        alertname: JujuModelRed
        exp_alerts:
          - exp_labels: {severity: critical, model: shop, status: red}
            exp_annotations: {summary: "Model shop has a unit or machine that has failed, or is lost or down"}
      - eval_time: 11m
        alertname: JujuModelStale
        exp_alerts:
          - exp_labels: {severity: warning, model: shop}
            exp_annotations: {summary: What is known of model shop is out of date}
      - eval_time: 6m
        alertname: JujuApplicationError
        exp_alerts:
          - exp_labels: {severity: critical, model: shop, application: web}
            exp_annotations: {summary: Application web in shop is in error}
      - eval_time: 31m
        alertname: JujuApplicationBlocked
        exp_alerts:
          - exp_labels: {severity: warning, model: shop, application: db}
            exp_annotations: {summary: Application db in shop is blocked}
      - eval_time: 16m
        alertname: JujuMachineNotStarted
        exp_alerts:
          - exp_labels: {severity: warning, hostname: one, juju_model: shop}
            exp_annotations: {summary: Machine one in shop is not started}
  - interval: 1m
    input_series:
      - {series: 'cachewatch_juju_unit_trouble{model="shop",unit="web/0",status="error"}', values: 1+0x2 stale}
      - {series: 'cachewatch_juju_unit_trouble{model="shop",unit="web/0",status="lost"}', values: _x3 1+0x7}
      - {series: 'cachewatch_juju_unit_trouble{model="shop",unit="web/1",status="error"}', values: 1+0x2 stale}
      - {series: 'cachewatch_juju_unit_trouble{model="shop",unit="web/2",status="blocked"}', values: 1+0x10}
      - {series: 'cachewatch_juju_machine_trouble{model="shop",machine="3",status="down"}', values: 1+0x10}
      - {series: 'cachewatch_juju_troubles_left_out{model="shop"}', values: 0+0x10}
      - {series: 'cachewatch_juju_troubles_left_out{model="lab"}', values: 7+0x10}
    alert_rule_test:
      - eval_time: 6m
        alertname: JujuUnitFailed
        exp_alerts:
          - exp_labels: {severity: critical, model: shop, unit: web/0}
            exp_annotations: {summary: Unit web/0 in shop has failed or is lost}
      - eval_time: 6m
        alertname: JujuMachineFailed
        exp_alerts:
          - exp_labels: {severity: critical, model: shop, machine: "3"}
            exp_annotations: {summary: Machine 3 in shop has failed or is down}
      - eval_time: 6m
        alertname: JujuTroublesLeftOut
        exp_alerts:
          - exp_labels: {severity: warning, model: lab}
            exp_annotations: {summary: 7 more units and machines in lab are in trouble}
