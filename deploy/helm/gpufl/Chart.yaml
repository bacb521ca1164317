apiVersion: v2
name: gpufl
description: A continuous GPU profiler, with an agent on each GPU node
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
