{{- /*
Copy this file into your chart. Argo CD runs these hooks in its PreSync phase.
Hooks come before the chart's other objects, so the Job brings its own permissions.
*/}}
{{- define "pre-pull.metadata" }}
  name: {{ .root.Release.Name }}-pre-pull
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: {{ .weight | quote }}
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
{{- end }}
{{- if .Values.prePull.enabled }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "pre-pull.metadata" (dict "root" . "weight" -2) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "pre-pull.metadata" (dict "root" . "weight" -2) }}
rules:
  - {apiGroups: [stowage.dev], resources: [imagepulls], verbs: [create, get]}
  - {apiGroups: [apps], resources: [deployments], resourceNames: [{{ .Release.Name | quote }}], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "pre-pull.metadata" (dict "root" . "weight" -1) }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name }}-pre-pull}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}-pre-pull, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "pre-pull.metadata" (dict "root" . "weight" 0) }}
spec:
  backoffLimit: 0
  template:
    spec:
      serviceAccountName: {{ .Release.Name }}-pre-pull
      restartPolicy: Never
      securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: pull
          image: {{ required "set prePull.image to Stowage's image" .Values.prePull.image | quote }}
          # On a first install there is no Deployment yet, and no pod to keep running.
          args: [pull, {{ .Values.image | quote }}, --for, deployment/{{ .Release.Name }}, --if-exists, --wait]
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 64Mi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
{{- end }}
