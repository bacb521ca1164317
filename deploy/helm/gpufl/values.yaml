image:
  # Build it from deploy/Dockerfile, and put your registry's name in front.
  repository: gpufl
  # The chart's appVersion, if this is empty.
  tag: ""
imagePullSecrets: []

# Makes the release's namespace, with the privileged Pod Security level. It is meant for `helm template`.
createNamespace: false

nri:
  # Gives new GPU containers the shim, with no change to their pods.
  enabled: true
  socket: /var/run/nri/nri.sock
  # The pods of these namespaces are not traced.
  optOutNamespaces: [kube-system, gpu-operator]

nvidia:
  # How the agent gets NVML without taking a GPU. Set it to "" if NVIDIA's runtime is the default one.
  runtimeClassName: nvidia
  # For the GPU Operator's NRI mode, which has no runtime class: management.nvidia.com/gpu=all
  cdiDevice: ""
  # Shows the agent every MIG device. Each node's driver must support MIG.
  monitorMig: false

metrics:
  port: 9464
  # Serves /metrics on the node's addresses, and not only on its loopback. It has no authentication.
  public: false

# The folder on each node that holds its store.
store: /var/lib/gpufl

# The agent's settings, as the text of gpufl.toml. For example:
#   config: |
#     [sinks.pyroscope]
#     url = "http://pyroscope.monitoring:4040"
config: ""
extraArgs: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

nodeSelector:
  # The processor that the image was built for. With an image for both, set it to null.
  kubernetes.io/arch: amd64
  nvidia.com/gpu.present: "true"
tolerations:
  - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
priorityClassName: ""
podAnnotations: {}
resources:
  requests: { cpu: 100m, memory: 256Mi }
  limits: { memory: 1Gi }
