{{- /* What it takes to pull in teams' namespaces, for the Kueue check or for ImagePulls. */}}
{{- if or .Values.kueue.enabled (.Values.imagePull).enabled }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stowage-helpers
  labels: {{- include "stowage.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [limitranges], verbs: [list, watch]}
  - {apiGroups: [node.k8s.io], resources: [runtimeclasses], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [create, delete]}
---
{{ include "stowage.binding" (dict "root" . "name" "stowage-helpers") }}
{{- if .Values.kueue.confinePods }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: stowage-helper-pods
  labels: {{- include "stowage.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE, DELETE]}
  matchConditions:
    - name: by-stowage-outside-its-namespace
      expression: >-
        request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:stowage' &&
        request.namespace != '{{ .Release.Namespace }}'
    # The manager has teams' own pod templates admitted, to learn what webhooks make of them. Nothing is stored.
    - name: not-a-dry-run
      expression: "!request.dryRun"
  variables:
    - {name: pod, expression: "request.operation == 'DELETE' ? oldObject : object"}
    - {name: deleting, expression: "request.operation == 'DELETE'"}
    - {name: containers, expression: "variables.pod.spec.containers + variables.pod.spec.?initContainers.orValue([])"}
  validations:
    - message: Stowage may touch only pods that carry its label
      expression: variables.pod.metadata.?labels[?'app.kubernetes.io/managed-by'].orValue('') == 'stowage'
    - message: a helper has no token, and nothing of the host
      expression: >-
        variables.deleting || !object.spec.?automountServiceAccountToken.orValue(true) &&
        !object.spec.?hostNetwork.orValue(false) && !object.spec.?hostPID.orValue(false) &&
        !object.spec.?hostIPC.orValue(false) && object.spec.securityContext.runAsNonRoot &&
        object.spec.volumes.all(v, !has(v.hostPath) && (v.name != 'stowage' || has(v.emptyDir)))
    - message: a helper runs nothing but Stowage's own binary
      expression: >-
        variables.deleting || variables.containers.all(c,
          !has(c.args) && !has(c.lifecycle) && !has(c.startupProbe) && !has(c.livenessProbe) && !has(c.readinessProbe) &&
          !has(c.ports) && c.terminationMessagePath == '/dev/termination-log' &&
          !c.securityContext.allowPrivilegeEscalation && !has(c.securityContext.capabilities.add) &&
          {{- if include "stowage.openshift" . }}
          c.securityContext.?runAsUser.orValue(1) != 0 && c.securityContext.?runAsNonRoot.orValue(true) &&
          {{- else }}
          !has(c.securityContext.runAsUser) && !has(c.securityContext.runAsNonRoot) &&
          {{- end }}
          c.volumeMounts.exists(m, m.mountPath == '/.stowage') &&
          c.volumeMounts.all(m, m.name == 'stowage' ? m.mountPath == '/.stowage' && !has(m.subPath) && !has(m.subPathExpr)
            : m.mountPath.startsWith('/var/run/secrets/') && !m.mountPath.contains('..')) &&
          (c.command in [['/.stowage/stowage', 'exit'], ['/.stowage/stowage', 'hold']] ||
            c.command == ['/stowage', 'install', '/.stowage'] && c.image == '{{ include "stowage.image" . }}'))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: stowage-helper-pods
  labels: {{- include "stowage.labels" . | nindent 4 }}
spec:
  policyName: stowage-helper-pods
  validationActions: [Deny]
{{- end }}
{{- end }}
