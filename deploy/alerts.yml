# Prometheus alert rules. They expect the scrape job to be named tandem.
groups:
  - name: tandem
    rules:
      - alert: TandemDown
        expr: up{job="tandem"} == 0
        for: 15m # the port is closed while a model loads
        labels: {severity: critical}
        annotations:
          summary: Tandem at {{ $labels.instance }} does not answer.
      - alert: TandemUnhealthy
        expr: tandem:healthy == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The workers of {{ $labels.model_name }} have not come back. /health gives the reason.
      - alert: TandemCanaryFailed
        expr: increase(tandem:canary_failures_total[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: A known prompt got another answer. Read the log, and run tandem doctor.
      - alert: TandemNonFinite
        expr: increase(vllm:corrupted_requests_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: A request met NaN or infinity, and was recomputed.
      - alert: TandemRestarted
        expr: increase(tandem:restarts_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: The workers were restarted within the last hour. The log has the cause.
      - alert: TandemRequestsFailing
        expr: increase(vllm:request_success_total{finished_reason="error"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Requests have ended in an error.
      - alert: TandemDraftsCollapsed
        expr: increase(tandem:acceptance_collapses_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: Hardly any drafts were accepted, which can be a first sign of corruption.
      - alert: TandemQueueStanding
        expr: vllm:num_requests_waiting > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Requests have been queueing for 15 minutes.
      - alert: TandemPreempting
        expr: increase(vllm:num_preemptions_total[15m]) > 5
        labels: {severity: warning}
        annotations:
          summary: The KV cache is too small for this load. Try --kv-cache-dtype fp8, or a lower --max-num-seqs.
