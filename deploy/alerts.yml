# Prometheus alert rules. One scrape job, with "freshrank" in its name, is one deployment.
# Every process reports the deployment's figures, so those are taken with max, never with sum.
groups:
  - name: freshrank-running
    rules:
      - alert: FreshrankAbsent
        expr: absent(freshrank_status_age_seconds)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No freshrank process is being scraped, so no other alert can fire.
      - alert: FreshrankProcessDown
        expr: up{job=~".*freshrank.*"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer, or refuses the token."
      - alert: FreshrankKafkaUnreachable
        expr: freshrank_status_age_seconds > 60
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot read from Kafka."
      - alert: FreshrankPartitionsUnserved
        expr: max by (job) (freshrank_partitions - freshrank_live_partitions) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} partitions have no worker, and their users get no new lists."
      - alert: FreshrankNoTrainer
        expr: max by (job) (freshrank_live_trainer) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No trainer is running. Workers serve the last model, and examples pile up.
      - alert: FreshrankFallingBehind
        expr: >-
          max by (job) (freshrank_lag_records) > 100000
          and max by (job) (deriv(freshrank_lag_records[10m])) >= 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The backlog is large and is not shrinking. Add workers.
      - alert: FreshrankStalled
        expr: max by (job) (freshrank_stalls) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Something holds freshrank up. `freshrank status` names it.
      - alert: FreshrankNotice
        expr: time() - max by (job) (freshrank_last_notice_timestamp_seconds) < 3600
        labels: {severity: warning}
        annotations:
          summary: A topic or a disk was lost or replaced. `freshrank status` says what followed.
      - alert: FreshrankListsStale
        expr: >-
          histogram_quantile(0.95,
            sum by (job, le) (rate(freshrank_feedback_to_list_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Feedback takes over 5 s to reach a list, at the 95th percentile. Add workers.
      - alert: FreshrankWeightsStale
        expr: >-
          histogram_quantile(0.95,
            sum by (job, le) (rate(freshrank_window_to_weights_seconds_bucket[5m]))) > 60
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Labels take over a minute to reach the workers' weights. The trainer is behind.

  - name: freshrank-learning
    rules:
      - alert: FreshrankClicksStopped
        expr: max by (job) (freshrank_click_outage) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Impressions flow but clicks have stopped. Check their producer.
      - alert: FreshrankClicksFell
        expr: min by (job) (freshrank_click_fall) < 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            Clicks have suddenly fallen to {{ $value | humanizePercentage }} of their rate.
            Check their producer, and whether impressions are being sent twice.
      - alert: FreshrankFeedbackStopped
        expr: >-
          max by (job, kind) (freshrank_feedback_stopped) == 1
          unless on (job) freshrank_click_outage == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Impressions flow, but no {{ $labels.kind }} comes. Check its producer."
      - alert: FreshrankFeedbackLate
        expr: max by (job) (freshrank_label_wait_seconds) > 600
        for: 15m
        labels: {severity: info}
        annotations:
          summary: Feedback comes over 10 minutes late, and learning waits as long for it.
      - alert: FreshrankModelHeld
        expr: max by (job) (freshrank_held) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The newest model is clearly worse, and is held back. See `freshrank rollback`.
      - alert: FreshrankArmFailed
        expr: max by (job, arm) (freshrank_arm_state{state=~"failed|held"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Arm {{ $labels.arm }} has failed or is held. `freshrank status` says why."
      - alert: FreshrankArmWorse
        expr: min by (job, arm, kind) (freshrank_arm_verdict) == -1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Arm {{ $labels.arm }} is clearly worse than the control in {{ $labels.kind }}."
      - alert: FreshrankArmMismatch
        expr: max by (job, arm) (freshrank_arm_mismatch) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The users of arm {{ $labels.arm }} do not match its share, so its test is void."
      - alert: FreshrankPaused
        expr: max by (job) (freshrank_paused) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Learning has been paused for an hour. `freshrank resume` goes on.
      - alert: FreshrankMiscalibrated
        expr: abs(ln(max by (job) (freshrank_calibration{head="click"}))) > 0.223  # ln 1.25
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Predicted and observed click rates differ by more than a factor of 1.25.
      - alert: FreshrankListsMiscalibrated
        expr: >-
          abs(ln(max by (job) (freshrank_served_calibration))) > 0.223
          and max by (job) (freshrank_served_clicks) > 100
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: >-
            The p_click served in first place and its clicks differ by more than a factor of 1.25.
            Check whether lists are cached, or are shown again before new ones are read.
      - alert: FreshrankFeedbackMiscalibrated  # a rarer kind's figure is mostly noise
        expr: >-
          abs(ln(max by (job, head) (freshrank_calibration{head!="click"}))) > 0.405
          and on (job, head) label_replace(
            max by (job, kind) (rate(freshrank_learned_total[30m])), "head", "$1", "kind", "(.*)")
          > on (job) group_left
            0.01 * max by (job) (rate(freshrank_learned_total{kind="impression"}[30m]))
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Predicted and observed {{ $labels.head }} differ by more than a factor of 1.5."
      - alert: FreshrankLossRose
        expr: max by (job) (increase(freshrank_drifts_total[15m])) > 0
        labels: {severity: info}
        annotations:
          summary: The click log-loss has risen markedly.
      - alert: FreshrankUpdatesDropped
        expr: max by (job) (increase(freshrank_dropped_updates_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Model updates were not finite, and were left out. Check the learning rates.
      - alert: FreshrankDeadLetters
        expr: max by (job) (rate(freshrank_dead_letters_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Records keep being refused. The dead-letters topic gives each one's reason.
      - alert: FreshrankInputsDoNotFit
        expr: max by (job) (freshrank_misfits) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Some input is not read as it was meant. `freshrank status` names it.
      - alert: FreshrankFeedbackUnjoined
        expr: >-
          sum by (job) (max by (job, reason)
            (rate(freshrank_skipped_total{reason=~"no_impression|too_late"}[10m])))
          > 0.1 * sum by (job) (max by (job, kind)
            (rate(freshrank_learned_total{kind!="impression"}[10m])))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: For every ten pieces of feedback learned, one is too late or finds no impression.
