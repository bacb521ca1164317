#!/bin/sh
# Prints deploy/kubernetes/daemonset.yaml, for clusters without Helm. Further options go to `helm template`.
set -eu
echo "# Made by deploy/helm/render.sh from the chart in deploy/helm/gpufl."
exec helm template gpufl "$(dirname "$0")/gpufl" --namespace gpufl --set createNamespace=true "$@"
