# Every relay reports the same backlog, so those rules take one value for each job.
# Give each installation a job of its own, with "sendoff" in its name.
groups:
  - name: sendoff
    rules:
      - alert: SendoffNoRelay
        expr: max by (job) (up{job=~".*sendoff.*"}) == 0 or absent(up{job=~".*sendoff.*"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No relay answers a scrape
          description: Messages are still enqueued, and may not be delivered. Start a relay.

      - alert: SendoffRelayStalled
        expr: sendoff_relay_leased == 0 or sendoff_relay_stalled == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot work"
          description: It has no lease, or a call to the database is stuck. Its log says why, and a restart does not help.

      - alert: SendoffBacklogUnread
        expr: max by (job) (sendoff_database_up) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No relay can read the backlog
          description: The alerts about queues are silent until one can. The relays' logs say why.

      - alert: SendoffNotSorting
        expr: min by (job) (sendoff_unsorted_messages) >= 100000
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: Messages are not reaching their queues
          description: No relay is sorting, or producers are faster than the sorter.

      - alert: SendoffQueueUnserved
        expr: max by (job, queue) (sendoff_queue_unserved) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: No running relay delivers {{ $labels.queue }}
          description: Add it to a relay's file, or delete it.

      - alert: SendoffQueueBehind
        expr: max by (job, queue) (sendoff_oldest_wait_seconds) > 600
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.queue }} is over 10 minutes behind"
          description: It is slow, limited or paused, or it lacks workers. The console shows which.

      - alert: SendoffQueuePaused
        expr: max by (job, queue) (sendoff_queue_paused) > 0
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.queue }} has been paused for an hour"
          description: "`sendoff audit` says who paused it."

      - alert: SendoffOutage
        expr: max by (job, queue) (sendoff_queue_outage) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The receiver of {{ $labels.queue }} fails everything
          description: The queue sends only probes, and recovers by itself once they are answered.

      - alert: SendoffAttemptsFailing
        expr: |
          sum by (job, queue) (rate(sendoff_attempts_total{outcome="failed"}[10m]))
            / sum by (job, queue) (rate(sendoff_attempts_total[10m])) > 0.25
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Over a quarter of the attempts of {{ $labels.queue }} fail
          description: "`sendoff messages list --state retrying` has the reasons."

      - alert: SendoffDeadMessages
        expr: max by (job, queue) (sendoff_messages{state="dead"}) > 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.queue }} has dead messages"
          description: Replay or discard them. Their keys may be waiting.

      - alert: SendoffUnknownOutcomes
        expr: max by (job, queue) (sendoff_messages{state="unknown"}) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.queue }} has messages that may or may not have taken effect"
          description: Look at the receiver's records, and resolve them. Their keys are waiting.

      - alert: SendoffMessagesBlocked
        expr: max by (job, queue) (sendoff_messages{state="blocked"}) > 0
        for: 6h
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.queue }} has had blocked messages for 6 hours"
          description: An earlier message holds their key, or no relay has their handler. The console shows which.

      - alert: SendoffUnroutedMessages
        expr: max by (job) (sendoff_unrouted_messages) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: No queue takes some messages
          description: "`sendoff messages list --state unrouted` has their topics."

      - alert: SendoffReloadFailed
        expr: sendoff_reload_failed == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} could not reload its file"
          description: It runs as before, and may not start again with this file. `sendoff status` says why.

      - alert: SendoffSchedulesStuck
        expr: max by (job) (sendoff_schedules_failing) > 0 or max by (job) (sendoff_schedule_lag_seconds) > 300
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: A schedule is not ticking
          description: "`sendoff schedules list` shows its error or its overdue tick."

      - alert: SendoffRetentionFailing
        expr: max by (job) (sendoff_retention_failing) == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Space is not coming back
          description: "`sendoff status` says what holds retention up."

      - alert: SendoffOldTransaction
        expr: max by (job) (sendoff_horizon_age_seconds) > 3 * 3600
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: A transaction has been open for over 3 hours
          description: It stops vacuum, and may pin the log. `sendoff status --json` names it under `horizon`.
