# For `promtool test rules`. Every alert fires for the host `bad`, and none for `good`.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{instance="bad"}', values: 1 0x90}
      - {series: 'up{instance="good"}', values: 1x90}
      - {series: 'up{instance="good",job="another"}', values: 0x90}
      - {series: 'gpufl_agent_cpu_seconds_total{instance="bad"}', values: "1"}
      - {series: 'gpufl_agent_cpu_seconds_total{instance="good"}', values: 1x90}
      - {series: 'gpufl_sink_up{instance="bad"}', values: 0x90}
      - {series: 'gpufl_sink_up{instance="good"}', values: 1x70 0x20}
      - {series: 'gpufl_sink_losses_total{instance="bad"}', values: 0+1x90}
      - {series: 'gpufl_sink_losses_total{instance="good"}', values: 5x90}
      - {series: 'gpufl_losses_total{instance="bad",reason="call_ring_full"}', values: 0+1x90}
      - {series: 'gpufl_losses_total{instance="good",reason="launch_without_record"}', values: 0+1x90}
      - {series: 'gpufl_processes{instance="bad",state="no_cupti"}', values: 1x90}
      - {series: 'gpufl_processes{instance="good",state="sampled"}', values: 1x90}
      - {series: 'gpufl_over_budget{instance="bad"}', values: 1x90}
      - {series: 'gpufl_over_budget{instance="good"}', values: 0x90}
      - {series: 'gpufl_device_utilization_ratio{instance="bad",gpu_uuid="a"}', values: 0x90}
      - {series: 'gpufl_device_process_memory_bytes{instance="bad",gpu_uuid="a",pid="1"}', values: 9x90}
      - {series: 'gpufl_device_utilization_ratio{instance="good",gpu_uuid="free"}', values: 0x90}
      - {series: 'gpufl_device_utilization_ratio{instance="good",gpu_uuid="b"}', values: 0.9x90}
      - {series: 'gpufl_device_process_memory_bytes{instance="good",gpu_uuid="b",pid="1"}', values: 9x90}
      - {series: 'gpufl_device_throttled{instance="bad",reason="hw_slowdown"}', values: 1x90}
      - {series: 'gpufl_device_throttled{instance="good",reason="sw_power_cap"}', values: 1x90}
      - {series: 'gpufl_device_ecc_uncorrected_errors_total{instance="bad"}', values: 0x60 1x30}
      - {series: 'gpufl_device_ecc_uncorrected_errors_total{instance="good"}', values: 2x90}
      - {series: 'gpufl_nccl_collectives_total{instance="bad",communicator="c"}', values: 7x90}
      - {series: 'gpufl_nccl_collectives_total{instance="good",communicator="c"}', values: 8x90}
      - {series: 'gpufl_nccl_quiet_seconds{instance="bad",communicator="c"}', values: 0+60x90}
      - {series: 'gpufl_nccl_quiet_seconds{instance="good",communicator="c"}', values: 0+60x90}
      - {series: 'gpufl_nccl_asleep_seconds{instance="bad",communicator="c"}', values: 0+60x90}
      - {series: 'gpufl_nccl_asleep_seconds{instance="good",communicator="c"}', values: 0+60x90}
      - {series: 'gpufl_nccl_collectives_total{instance="bad",communicator="d",pid="2"}', values: 8x90}
      - {series: 'gpufl_nccl_collectives_total{instance="good",communicator="e",pid="1"}', values: 8x90}
      - {series: 'gpufl_nccl_quiet_seconds{instance="bad",communicator="d",pid="2"}', values: 0+60x90}
      - {series: 'gpufl_nccl_quiet_seconds{instance="good",communicator="e",pid="1"}', values: 0+60x90}
      - {series: 'gpufl_device_process_memory_bytes{instance="bad",gpu_uuid="b",pid="2"}', values: 9x90}
      - {series: 'gpufl_device_utilization_ratio{instance="bad",gpu_uuid="b"}', values: 1x90}
      - {series: 'gpufl_device_memory_utilization_ratio{instance="bad",gpu_uuid="b"}', values: 0x90}
      - {series: 'gpufl_device_memory_utilization_ratio{instance="good",gpu_uuid="b"}', values: 0.4x90}
    promql_expr_test:
      - expr: count by (instance) (count by (instance, alertname) (ALERTS{alertstate="firing"}))
        eval_time: 80m
        exp_samples: [{labels: '{instance="bad"}', value: 11}]
