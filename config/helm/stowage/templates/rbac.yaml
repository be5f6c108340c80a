# docs/security.md says what each rule is for.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: stowage
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stowage.labels" . | nindent 4 }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: stowage-worker
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stowage.labels" . | nindent 4 }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stowage
  labels: {{- include "stowage.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [eraser.sh], resources: [imagejobs], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [eraser.sh], resources: [imagelists], verbs: [list, watch]}
  - {apiGroups: [eraser.sh], resources: [imagejobs/status, imagelists/status], verbs: [patch]}
  - {apiGroups: [eraser.sh], resources: [imagejobs/finalizers, imagelists/finalizers], verbs: [update]}
  - {apiGroups: [stowage.dev], resources: [imageinventories], verbs: [get, list, watch, create, delete]}
  - {apiGroups: [stowage.dev], resources: [nodeimagepolicies], verbs: [list, watch]}
  - {apiGroups: [stowage.dev], resources: [imagepulls], verbs: [list, watch, delete]}
  - {apiGroups: [stowage.dev], resources: [imageinventories/status, nodeimagepolicies/status, imagepulls/status], verbs: [patch]}
  - {apiGroups: [stowage.dev], resources: [nodeimagepolicies/finalizers], verbs: [update]}
  - apiGroups: [apps]
    resources: [deployments, statefulsets, daemonsets, replicasets, controllerrevisions]
    verbs: [list, watch]
  - {apiGroups: [batch], resources: [cronjobs, jobs], verbs: [list, watch]}
  {{- if .Values.startupTaint.enabled }}
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch]}
  {{- end }}
---
{{ include "stowage.binding" (dict "root" . "name" "stowage") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: stowage
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stowage.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods, configmaps], verbs: [create, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [patch]}
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [pods/log, podtemplates], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [stowage], verbs: [get, update]}
---
{{ include "stowage.binding" (dict "root" . "name" "stowage" "namespace" .Release.Namespace) }}
---
# Bound to nobody. It shows every team's images, so it is not a part of the built-in view role.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stowage-viewer
  labels: {{- include "stowage.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
  - {apiGroups: [eraser.sh], resources: [imagejobs, imagelists], verbs: [get, list, watch]}
  - apiGroups: [stowage.dev]
    resources: [imageinventories, nodeimagepolicies, imagepulls, imagecheckconfigs]
    verbs: [get, list, watch]
