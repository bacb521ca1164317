{{- with .Values.config }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $.Release.Name }}
  namespace: {{ $.Release.Namespace }}
data:
  gpufl.toml: {{ toJson . }}
{{- end }}
