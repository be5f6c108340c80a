{{- define "stowage.labels" -}}
app.kubernetes.io/name: stowage
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- define "stowage.image" -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion }}
{{- required "set image.repository to where you pushed Stowage's image" .Values.image.repository }}:{{ kindIs "float64" $tag | ternary (int64 $tag) $tag }}
{{- end }}

{{/* Gives the manager the Role or ClusterRole `name`. Takes a dict of root, name and, for a Role, namespace. */}}
{{- define "stowage.binding" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ if not .namespace }}Cluster{{ end }}RoleBinding
metadata:
  name: {{ .name }}
  {{- with .namespace }}
  namespace: {{ . | quote }}
  {{- end }}
  labels: {{- include "stowage.labels" .root | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ if not .namespace }}Cluster{{ end }}Role, name: {{ .name }}}
subjects:
  - {kind: ServiceAccount, name: stowage, namespace: {{ .root.Release.Namespace | quote }}}
{{- end }}

{{/* Not empty on OpenShift. With --reuse-values, the values of an earlier release lack the key. */}}
{{- define "stowage.openshift" -}}
{{- if (.Values.openshift).enabled }}true{{ end }}
{{- end }}
