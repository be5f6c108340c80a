{{- if (.Values.imagePull).enabled }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stowage-imagepulls
  labels: {{- include "stowage.labels" . | nindent 4 }}
rules:
  - {apiGroups: [apps], resources: [deployments, statefulsets, daemonsets], verbs: [get]}
  - {apiGroups: [batch], resources: [cronjobs, jobs], verbs: [get]}
  - {apiGroups: [""], resources: [resourcequotas], verbs: [list]}
  - {apiGroups: [stowage.dev], resources: [imagepulls], verbs: [create]}
  {{- if not .Values.kueue.enabled }}
  # Otherwise the role for Kueue has this.
  - {apiGroups: [""], resources: [namespaces], verbs: [list, watch]}
  {{- end }}
---
{{ include "stowage.binding" (dict "root" . "name" "stowage-imagepulls") }}
{{- range $role, $verbs := dict "view" "get, list, watch" "edit" "create, update, patch, delete, deletecollection" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stowage-imagepulls-{{ $role }}
  labels: {{- include "stowage.labels" $ | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - {apiGroups: [stowage.dev], resources: [imagepulls], verbs: [{{ $verbs }}]}
{{- end }}
{{- end }}
