#!/bin/sh
# Lints the chart, validates what it renders, and checks that the plain manifest is up to date.
set -eu
PATH=target/tools/linters/bin:target/tools/venv/bin:$PATH
rendered=target/every-value.yaml
helm lint --quiet --strict deploy/helm/gpufl
deploy/helm/render.sh --values tests/kubernetes/every-value.yaml >$rendered
kubernetes-validate --strict $rendered deploy/kubernetes/*.yaml
deploy/helm/render.sh | diff deploy/kubernetes/daemonset.yaml - || {
    echo "To update it: deploy/helm/render.sh >deploy/kubernetes/daemonset.yaml" >&2
    exit 1
}
