{{- with .Values.runtimeConfig }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: eraser-manager-config
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "stowage.labels" $ | nindent 4 }}
data:
  {{- /* Eraser's chart fills in other defaults than its manager does, so the manager must know that these are values. */}}
  controller_manager_config.yaml: |
    {{- merge (deepCopy .) (dict "kind" "EraserConfig" "fromHelmValues" true) | toYaml | nindent 4 }}
{{- end }}
{{- range $namespace := append .Values.eraser.exclusionNamespaces .Release.Namespace | uniq }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: stowage-eraser
  namespace: {{ $namespace | quote }}
  labels: {{- include "stowage.labels" $ | nindent 4 }}
rules:
  # Exclusion lists are found by a label, which RBAC cannot express. Only the release's namespace holds state.
  - {apiGroups: [""], resources: [configmaps], verbs: [list, watch{{ if eq $namespace $.Release.Namespace }}, patch{{ end }}]}
---
{{ include "stowage.binding" (dict "root" $ "name" "stowage-eraser" "namespace" $namespace) }}
{{- end }}
