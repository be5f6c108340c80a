{{/* What the pods of the manager and of the uninstall hook have in common. Takes a dict of root and labels. */}}
{{- define "stowage.pod" -}}
{{- $root := .root }}
{{- $labels := .labels }}
{{- with $root -}}
metadata:
  {{- /* Workers have no mesh's sidecar, so they could not reach a manager that has one under strict mutual TLS. */}}
  {{- $meshLabels := dict "sidecar.istio.io/inject" "false" "istio.io/dataplane-mode" "none" "kuma.io/sidecar-injection" "disabled" }}
  {{- $meshAnnotations := dict "linkerd.io/inject" "disabled" "consul.hashicorp.com/connect-inject" "false" }}
  labels: {{- merge $labels .Values.podLabels $meshLabels | toYaml | nindent 4 }}
  annotations: {{- merge dict (.Values.podAnnotations | default dict) $meshAnnotations | toYaml | nindent 4 }}
spec:
  serviceAccountName: stowage
  enableServiceLinks: false
  terminationGracePeriodSeconds: 10
  securityContext:
    runAsNonRoot: true
    {{- if not (include "stowage.openshift" .) }}
    runAsUser: 65532
    runAsGroup: 65532
    {{- end }}
    seccompProfile: {type: RuntimeDefault}
  {{- $secrets := .Values.imagePullSecrets }}
  {{- range dig "manager" "pullSecrets" list .Values.runtimeConfig | default list | compact }}
  {{- $secrets = append $secrets (dict "name" .) }}
  {{- end }}
  {{- with $secrets }}
  imagePullSecrets: {{ uniq . | toJson }}
  {{- end }}
  {{- range $field := list "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
  {{- with get $root.Values $field }}
  {{ $field }}: {{ toJson . }}
  {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{/* The same for their one container. */}}
{{- define "stowage.container" -}}
image: {{ include "stowage.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
args:
  - --worker-service-account=stowage-worker
  - --kueue={{ .Values.kueue.enabled }}
  {{- if include "stowage.openshift" . }}
  - --cluster-assigns-users=true
  {{- end }}
  {{- $imagePull := .Values.imagePull | default dict }}
  - --image-pulls={{ dig "enabled" false $imagePull }}
  - --image-pull-max-disk-percent={{ dig "maxDiskPercent" 100 $imagePull }}
  - --image-pull-if-registry-fails={{ dig "ifRegistryFails" "Fail" $imagePull }}
  {{- if hasKey .Values "maxDiskPercent" }}
  - --max-disk-percent={{ .Values.maxDiskPercent }}
  {{- end }}
  {{- $share := .Values.share | default dict }}
  - --share={{ dig "enabled" true $share }}
  - --share-copies={{ dig "copies" 2 $share }}
  - --unpack-parallelism={{ dig "parallelism" 4 (.Values.unpack | default dict) }}
  {{- $size := dig "minSize" "64Mi" $share }}
  - --share-min-size={{ kindIs "float64" $size | ternary (int64 $size) $size }}
  {{- range $flag, $value := dict
    "image" (include "stowage.image" .)
    "image-pull-policy" .Values.image.pullPolicy
    "log-format" .Values.logFormat
    "log-level" .Values.logLevel
    "max-nodes" .Values.maxNodes
    "max-tasks-per-node" .Values.maxTasksPerNode
    "runtime-socket" .Values.runtimeSocket
    "containerd-root" .Values.containerdRoot
    "worker-priority-class" .Values.worker.priorityClassName
    "worker-selinux-type" (.Values.worker.selinuxType | default (empty (include "stowage.openshift" .) | ternary "" "spc_t"))
    "trivy-image" .Values.trivy.image
    "trivy-db-repository" .Values.trivy.dbRepository
    "trivy-java-db-repository" .Values.trivy.javaDbRepository
    "trivy-db-secret" .Values.trivy.dbSecret }}
  {{- with $value }}
  - {{ printf "--%s=%v" $flag . | quote }}
  {{- end }}
  {{- end }}
  {{- range .Values.imagePullSecrets }}
  - {{ printf "--image-pull-secret=%s" .name | quote }}
  {{- end }}
  {{- range .Values.eraser.exclusionNamespaces }}
  - --exclusion-namespace={{ . }}
  {{- end }}
env:
  - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
  - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
  - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
resources: {{- toYaml .Values.resources | nindent 2 }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}
