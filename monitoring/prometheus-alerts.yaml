# Add this file to `rule_files` in prometheus.yml. The rules fit any job name, and fire per instance.
groups:
  - name: phalanx
    rules:
      - alert: PhalanxDown
        expr: up == 0 and on (job, instance) last_over_time(phalanx_build_info[1d])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Prometheus cannot scrape the server. If it runs, check the API key that the scrape sends.

      - alert: PhalanxReplicaDown
        expr: phalanx_model_replica_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A replica's recovery is slow or failing. The log has the rank and the cause.

      - alert: PhalanxStepStuck
        # Raise the age if --liveness-interval is above a minute.
        expr: phalanx_model_liveness_probe_age_seconds > 120 and phalanx_model_running_sequences > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A step has not come back. The shards are replaced after --step-timeout.

      - alert: PhalanxRequestsFailing
        expr: |
          sum by (job, instance) (rate(phalanx_requests_ended_total{outcome=~"failed|unavailable"}[5m]))
            / sum by (job, instance) (rate(phalanx_requests_ended_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of requests fail. Each one's log line has the reason.

      - alert: PhalanxOverloaded
        expr: |
          sum by (job, instance) (rate(phalanx_requests_ended_total{outcome=~"overloaded|dropped"}[5m]))
            / sum by (job, instance) (rate(phalanx_requests_ended_total[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of requests are turned away. Each one's log line names the limit.

      - alert: PhalanxSlowFirstToken
        # Set the threshold to what your users will wait for.
        expr: |
          histogram_quantile(0.95,
            sum by (job, instance, model, le) (rate(phalanx_model_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of requests wait more than 10 s for their first token.

      - alert: PhalanxPreempting
        expr: rate(phalanx_model_preemptions_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The KV cache is too small for the load. See --max-batch-total-tokens.

      - alert: PhalanxRestarting
        expr: increase(phalanx_restarts_total[10m]) > 2.5 # three or more; `increase` extrapolates
        labels: {severity: warning}
        annotations:
          summary: Faults keep coming, and the server exits at --max-restarts. The log has each cause.

      - alert: PhalanxPoisonousRequest
        expr: increase(phalanx_model_poisonous_requests_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: A request crashed the shards, because of a bug or a lack of memory.

      - alert: PhalanxFallback
        expr: phalanx_model_fallback == 1
        labels: {severity: warning}
        annotations:
          summary: A fast path failed its self-check, so the server is much slower.

      - alert: PhalanxEventLoopLag
        expr: histogram_quantile(0.99, rate(phalanx_event_loop_lag_seconds_bucket[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The router is short of CPU time, which delays every stream.

      - alert: PhalanxTensorModelError
        expr: phalanx_tensor_model_errors > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A model of the repository has an error. Its status and the log say which.
