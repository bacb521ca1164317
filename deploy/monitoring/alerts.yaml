# Alert rules for Prometheus, on the agent's /metrics. They work under any job name.
groups:
  - name: gpufl-agents
    rules:
      - alert: GpuflAgentDown
        expr: up == 0 and on (job, instance) last_over_time(gpufl_agent_cpu_seconds_total[1d])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The agent at {{ $labels.instance }} does not answer. See its log."
      - alert: GpuflBackEndDown
        expr: gpufl_sink_up == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot send to {{ $labels.sink }}. Its log says why."
      - alert: GpuflBackEndLosesData
        expr: increase(gpufl_sink_losses_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.sink }} will never get some data of {{ $labels.instance }}: {{ $labels.reason }}."
      # The other reasons also count when a job ends or tracing starts, which is no fault.
      - alert: GpuflAgentLosesEvents
        expr: increase(gpufl_losses_total{reason=~"call_ring_full|activity_ring_full|cupti_dropped|store_write_failed"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps losing events: {{ $labels.reason }}."
      - alert: GpuflJobsNotTraced
        expr: gpufl_processes{state=~"no_cupti|failed|not_attached"} > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} has jobs in the state {{ $labels.state }}. Run gpufl doctor --pid."
      - alert: GpuflJobOverBudget
        expr: gpufl_over_budget == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Tracing slows pid {{ $labels.pid }} on {{ $labels.instance }} by more than --max-overhead."

  - name: gpufl-gpus
    rules:
      - alert: GpuflGpuHeldButIdle
        expr: avg_over_time(gpufl_device_utilization_ratio[10m]) < 0.05 and on (instance, gpu_uuid) gpufl_device_process_memory_bytes
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "A process has held {{ $labels.gpu_uuid }} on {{ $labels.instance }} for an hour, and hardly used it."
      # A busy GPU often runs at its power cap, so that is left out.
      - alert: GpuflGpuThrottled
        expr: gpufl_device_throttled{reason=~"hw_slowdown|hw_thermal_slowdown|sw_thermal_slowdown|hw_power_brake_slowdown"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.gpu_uuid }} on {{ $labels.instance }} is held down by {{ $labels.reason }}. Check its cooling and power."
      - alert: GpuflUncorrectedMemoryError
        expr: increase(gpufl_device_ecc_uncorrected_errors_total[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.gpu_uuid }} on {{ $labels.instance }} had a memory error that was not corrected."
      # A rank that is stuck looks like one that waits for its storage, so these say only what was seen.
      - alert: GpuflRankHasNotArrived
        expr: >-
          gpufl_nccl_collectives_total < on (communicator) group_left () max by (communicator) (gpufl_nccl_collectives_total)
          and on (communicator) min by (communicator) (gpufl_nccl_quiet_seconds) > 30
          and gpufl_nccl_asleep_seconds > 30
        labels: {severity: warning}
        annotations:
          summary: "A job has waited 30 s for rank {{ $labels.rank }}, pid {{ $labels.pid }} on {{ $labels.instance }}, which does next to nothing. gpufl top there shows its stack."
      - alert: GpuflRanksSpin
        expr: >-
          gpufl_nccl_quiet_seconds > 30
          and on (communicator) max by (communicator) (gpufl_nccl_collectives_total) == min by (communicator) (gpufl_nccl_collectives_total)
          and on (instance, pid) (gpufl_device_process_memory_bytes
            and on (instance, gpu_uuid) min_over_time(gpufl_device_utilization_ratio[30s]) >= 0.9
            and on (instance, gpu_uuid) max_over_time(gpufl_device_memory_utilization_ratio[30s]) == 0)
        labels: {severity: warning}
        annotations:
          summary: "No rank is behind, but the GPU of pid {{ $labels.pid }} on {{ $labels.instance }} has spun for 30 s, as in a collective that waits for the network."
