# A job that loads the shim on a node without NRI. Copy `env`, `volumeMounts` and `volumes` into your own.
apiVersion: v1
kind: Pod
metadata:
  name: trainer
spec:
  restartPolicy: Never
  containers:
    - name: trainer
      image: pytorch/pytorch
      command: [python, train.py]
      resources:
        limits: { nvidia.com/gpu: 1 }
      env:
        - { name: CUDA_INJECTION64_PATH, value: &shim /var/lib/gpufl-shim/libgpufl_cupti_shim.so }
        - { name: NVTX_INJECTION64_PATH, value: *shim }
      volumeMounts:
        - { name: gpufl-shim, mountPath: /var/lib/gpufl-shim, readOnly: true }
  volumes:
    - name: gpufl-shim
      hostPath: { path: /var/lib/gpufl-shim, type: DirectoryOrCreate }
