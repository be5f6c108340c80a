{{- if include "stowage.openshift" . }}
# A worker runs as root and mounts the runtime's socket. No narrower SCC that OpenShift ships allows that as spc_t.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: stowage-worker
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stowage.labels" . | nindent 4 }}
rules:
  - {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [privileged], verbs: [use]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: stowage-worker
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stowage.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: stowage-worker}
subjects:
  - {kind: ServiceAccount, name: stowage-worker, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
