# promtool test rules deploy/prometheus/alerts.test.yml
rule_files: [alerts.yml]

tests:
  - name: one relay is enough, and none is not
    interval: 1m
    input_series:
      - { series: 'up{job="sendoff", instance="a"}', values: 1x4 0x10 }
      - { series: 'up{job="sendoff", instance="b"}', values: 0x15 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"} + 0
        eval_time: 4m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"} + 0
        eval_time: 8m
        exp_samples:
          - { labels: '{alertname="SendoffNoRelay", severity="critical", alertstate="firing", job="sendoff"}', value: 1 }

  - name: nothing is scraped at all
    interval: 1m
    input_series:
      - { series: 'up{job="shop"}', values: 1x10 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"} + 0
        eval_time: 5m
        exp_samples:
          - { labels: '{alertname="SendoffNoRelay", severity="critical", alertstate="firing"}', value: 1 }

  - name: a failed reload that is mended passes, and one that is left names its relay
    interval: 1m
    input_series:
      - { series: 'up{job="sendoff", instance="a"}', values: 1x15 }
      - { series: 'sendoff_reload_failed{job="sendoff", instance="a"}', values: 0 1x14 }
      - { series: 'sendoff_reload_failed{job="sendoff", instance="b"}', values: 0 1 1 0x12 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"} + 0
        eval_time: 7m
        exp_samples:
          - { labels: '{alertname="SendoffReloadFailed", severity="warning", alertstate="firing", job="sendoff", instance="a"}', value: 1 }

  - name: a short stall passes, and a long one names its relay
    interval: 1m
    input_series:
      - { series: 'up{job="sendoff", instance="a"}', values: 1x400 }
      - { series: 'sendoff_relay_stalled{job="sendoff", instance="a"}', values: 0 1 0 0 0 1x10 }
      - { series: 'sendoff_relay_leased{job="sendoff", instance="a"}', values: 1x15 }
      - { series: 'sendoff_relay_leased{job="sendoff", instance="b"}', values: 1x4 0x10 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"} + 0
        eval_time: 4m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"} + 0
        eval_time: 8m
        exp_samples:
          - { labels: '{alertname="SendoffRelayStalled", severity="critical", alertstate="firing", job="sendoff", instance="a"}', value: 1 }
          - { labels: '{alertname="SendoffRelayStalled", severity="critical", alertstate="firing", job="sendoff", instance="b"}', value: 1 }

  - name: one relay that reads the backlog is enough
    interval: 1m
    input_series:
      - { series: 'up{job="sendoff", instance="a"}', values: 1x400 }
      - { series: 'sendoff_database_up{job="sendoff", instance="a"}', values: 1x4 0x10 }
      - { series: 'sendoff_database_up{job="sendoff", instance="b"}', values: 0x15 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"} + 0
        eval_time: 4m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"} + 0
        eval_time: 8m
        exp_samples:
          - { labels: '{alertname="SendoffBacklogUnread", severity="critical", alertstate="firing", job="sendoff"}', value: 1 }

  - name: a busy installation with a few failures is quiet
    interval: 1m
    input_series:
      - { series: 'up{job="sendoff", instance="a"}', values: 1x400 }
      - { series: 'sendoff_unsorted_messages{job="sendoff", instance="a"}', values: 500x400 }
      - { series: 'sendoff_oldest_wait_seconds{job="sendoff", instance="a", queue="q"}', values: 30x400 }
      - { series: 'sendoff_messages{job="sendoff", instance="a", state="pending", queue="q"}', values: 900x400 }
      - { series: 'sendoff_messages{job="sendoff", instance="a", state="dead", queue="q"}', values: 0x400 }
      - { series: 'sendoff_attempts_total{job="sendoff", instance="a", outcome="delivered", queue="q"}', values: 0+90x400 }
      - { series: 'sendoff_attempts_total{job="sendoff", instance="a", outcome="failed", queue="q"}', values: 0+10x400 }
      - { series: 'sendoff_horizon_age_seconds{job="sendoff", instance="a"}', values: 600x400 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"} + 0
        eval_time: 390m
        exp_samples: []

  - name: what two relays both report fires once
    interval: 1m
    input_series:
      - { series: 'up{job="sendoff", instance="a"}', values: 1x400 }
      - { series: 'sendoff_messages{job="sendoff", instance="a", state="dead", queue="q"}', values: 3x20 }
      - { series: 'sendoff_messages{job="sendoff", instance="b", state="dead", queue="q"}', values: 3x20 }
      - { series: 'sendoff_messages{job="sendoff", instance="a", state="unknown", queue="q"}', values: 1x20 }
      - { series: 'sendoff_messages{job="sendoff", instance="b", state="unknown", queue="q"}', values: 1x20 }
      - { series: 'sendoff_queue_outage{job="sendoff", instance="a", queue="q"}', values: 1x20 }
      - { series: 'sendoff_queue_outage{job="sendoff", instance="b", queue="q"}', values: 1x20 }
      - { series: 'sendoff_queue_unserved{job="sendoff", instance="a", queue="q"}', values: 1x20 }
      - { series: 'sendoff_queue_unserved{job="sendoff", instance="b", queue="q"}', values: 1x20 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"} + 0
        eval_time: 2m
        exp_samples:
          - { labels: '{alertname="SendoffDeadMessages", severity="warning", alertstate="firing", job="sendoff", queue="q"}', value: 1 }
      - expr: ALERTS{alertstate="firing"} + 0
        eval_time: 11m
        exp_samples:
          - { labels: '{alertname="SendoffDeadMessages", severity="warning", alertstate="firing", job="sendoff", queue="q"}', value: 1 }
          - { labels: '{alertname="SendoffUnknownOutcomes", severity="warning", alertstate="firing", job="sendoff", queue="q"}', value: 1 }
          - { labels: '{alertname="SendoffOutage", severity="critical", alertstate="firing", job="sendoff", queue="q"}', value: 1 }
          - { labels: '{alertname="SendoffQueueUnserved", severity="critical", alertstate="firing", job="sendoff", queue="q"}', value: 1 }

  - name: a queue falls behind
    interval: 1m
    input_series:
      - { series: 'up{job="sendoff", instance="a"}', values: 1x400 }
      - { series: 'sendoff_oldest_wait_seconds{job="sendoff", instance="a", queue="q"}', values: 0+60x30 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"} + 0
        eval_time: 12m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"} + 0
        eval_time: 17m
        exp_samples:
          - { labels: '{alertname="SendoffQueueBehind", severity="warning", alertstate="firing", job="sendoff", queue="q"}', value: 1 }

  - name: a pause and a held key are given time
    interval: 1m
    input_series:
      - { series: 'up{job="sendoff", instance="a"}', values: 1x400 }
      - { series: 'sendoff_queue_paused{job="sendoff", instance="a", queue="q"}', values: 1x400 }
      - { series: 'sendoff_messages{job="sendoff", instance="a", state="blocked", queue="q"}', values: 7x400 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"} + 0
        eval_time: 59m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"} + 0
        eval_time: 61m
        exp_samples:
          - { labels: '{alertname="SendoffQueuePaused", severity="warning", alertstate="firing", job="sendoff", queue="q"}', value: 1 }
      - expr: ALERTS{alertstate="firing"} + 0
        eval_time: 361m
        exp_samples:
          - { labels: '{alertname="SendoffQueuePaused", severity="warning", alertstate="firing", job="sendoff", queue="q"}', value: 1 }
          - { labels: '{alertname="SendoffMessagesBlocked", severity="warning", alertstate="firing", job="sendoff", queue="q"}', value: 1 }

  - name: failures are added up over relays
    interval: 1m
    input_series:
      - { series: 'up{job="sendoff", instance="a"}', values: 1x400 }
      - { series: 'sendoff_attempts_total{job="sendoff", instance="a", outcome="delivered", queue="q"}', values: 0+60x30 }
      - { series: 'sendoff_attempts_total{job="sendoff", instance="a", outcome="failed", queue="q"}', values: 0+15x30 }
      - { series: 'sendoff_attempts_total{job="sendoff", instance="b", outcome="failed", queue="q"}', values: 0+15x30 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"} + 0
        eval_time: 10m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"} + 0
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="SendoffAttemptsFailing", severity="warning", alertstate="firing", job="sendoff", queue="q"}', value: 1 }

  - name: the log is not being looked after
    interval: 1m
    input_series:
      - { series: 'up{job="sendoff", instance="a"}', values: 1x400 }
      - { series: 'sendoff_unsorted_messages{job="sendoff", instance="a"}', values: 100000x20 }
      - { series: 'sendoff_unrouted_messages{job="sendoff", instance="a"}', values: 2x20 }
      - { series: 'sendoff_schedules_failing{job="sendoff", instance="a"}', values: 1x20 }
      - { series: 'sendoff_retention_failing{job="sendoff", instance="a"}', values: 1x20 }
      - { series: 'sendoff_horizon_age_seconds{job="sendoff", instance="a"}', values: 10800+60x20 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"} + 0
        eval_time: 4m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"} + 0
        eval_time: 16m
        exp_samples:
          - { labels: '{alertname="SendoffNotSorting", severity="critical", alertstate="firing", job="sendoff"}', value: 1 }
          - { labels: '{alertname="SendoffUnroutedMessages", severity="warning", alertstate="firing", job="sendoff"}', value: 1 }
          - { labels: '{alertname="SendoffSchedulesStuck", severity="warning", alertstate="firing", job="sendoff"}', value: 1 }
          - { labels: '{alertname="SendoffRetentionFailing", severity="warning", alertstate="firing", job="sendoff"}', value: 1 }
          - { labels: '{alertname="SendoffOldTransaction", severity="warning", alertstate="firing", job="sendoff"}', value: 1 }
