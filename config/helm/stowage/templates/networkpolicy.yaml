{{- if dig "networkPolicy" true (.Values.share | default dict) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: stowage-workers
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stowage.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/managed-by: stowage, stowage.dev/role: worker}
    matchExpressions:
      - {key: stowage.dev/work, operator: In, values: [pull, pull-after-disk-full, serve]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/managed-by: stowage, stowage.dev/role: worker}
      ports:
        - {protocol: TCP, port: 8444}
{{- end }}
