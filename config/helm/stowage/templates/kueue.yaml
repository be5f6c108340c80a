{{- if .Values.kueue.enabled }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stowage-kueue
  labels: {{- include "stowage.labels" . | nindent 4 }}
rules:
  - apiGroups: [kueue.x-k8s.io]
    resources: [admissionchecks, workloads, clusterqueues, localqueues, resourceflavors]
    verbs: [list, watch]
  - {apiGroups: [kueue.x-k8s.io], resources: [admissionchecks/status, workloads/status], verbs: [patch]}
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [get, patch]}
  - {apiGroups: [stowage.dev], resources: [imagecheckconfigs], verbs: [list, watch]}
  - {apiGroups: [""], resources: [namespaces], verbs: [list, watch]}
---
{{ include "stowage.binding" (dict "root" . "name" "stowage-kueue") }}
{{- if .Values.kueue.confinePods }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: stowage-parking
  labels: {{- include "stowage.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [kueue.x-k8s.io], apiVersions: ["*"], resources: [workloads], operations: [UPDATE]}
  matchConditions:
    - name: by-stowage
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:stowage'
  variables:
    - {name: new, expression: "dyn(object)"}
    - {name: old, expression: "dyn(oldObject)"}
    - {name: annotations, expression: "variables.new.metadata.?annotations.orValue({})"}
    - {name: oldAnnotations, expression: "variables.old.metadata.?annotations.orValue({})"}
  validations:
    - message: Stowage may change only spec.active and its own annotation
      expression: >-
        variables.new.spec.all(k, k == 'active' || k in variables.old.spec && variables.new.spec[k] == variables.old.spec[k]) &&
        variables.old.spec.all(k, k == 'active' || k in variables.new.spec) &&
        variables.annotations.all(k, k == 'stowage.dev/parked' || variables.oldAnnotations[?k] == variables.annotations[?k]) &&
        variables.oldAnnotations.all(k, k == 'stowage.dev/parked' || k in variables.annotations) &&
        ['labels', 'finalizers', 'ownerReferences'].all(k, variables.new.metadata[?k] == variables.old.metadata[?k])
    - message: Stowage may reactivate only a workload that it has parked
      expression: >-
        'stowage.dev/parked' in variables.oldAnnotations ||
        variables.old.spec.?active.orValue(true) && !variables.new.spec.?active.orValue(true)
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: stowage-parking
  labels: {{- include "stowage.labels" . | nindent 4 }}
spec:
  policyName: stowage-parking
  validationActions: [Deny]
{{- end }}
{{- end }}
