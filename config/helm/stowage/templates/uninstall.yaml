{{- /* The hook runs as the manager, in that one's place. It has these further permissions only while it runs. */}}
{{- range $kind := list "Role" "RoleBinding" }}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: stowage-uninstall
  namespace: {{ $.Release.Namespace | quote }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
{{- if eq $kind "Role" }}
rules:
  - {apiGroups: [apps], resources: [deployments/scale], resourceNames: [stowage], verbs: [get, patch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [stowage], verbs: [delete]}
  - {apiGroups: [""], resources: [secrets, configmaps], verbs: [deletecollection]}
{{- else }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: stowage-uninstall}
subjects:
  - {kind: ServiceAccount, name: stowage, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
---
{{- end }}
apiVersion: batch/v1
kind: Job
metadata:
  name: stowage-uninstall
  namespace: {{ .Release.Namespace | quote }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  activeDeadlineSeconds: 330
  ttlSecondsAfterFinished: 3600
  template:
    {{- include "stowage.pod" (dict "root" . "labels" (dict "app.kubernetes.io/name" "stowage-uninstall")) | nindent 4 }}
      restartPolicy: Never
      containers:
        - name: uninstall
          command: [/stowage, uninstall]
          {{- include "stowage.container" . | nindent 10 }}
