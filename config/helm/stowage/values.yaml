image:
  # Required: where you pushed the image that `make image` built.
  repository: ""
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
# Secrets in the release's namespace for pulling that image, as [{name: ...}].
imagePullSecrets: []

# One replica leads; a second takes over within seconds.
replicas: 1
# At debug, each reconcile says what triggered it, and what it decided.
logLevel: info
# text or json.
logFormat: text
# How many nodes all jobs together may work on at once.
maxNodes: 250
# How many of Stowage's pods may work on one node at once. A pull that holds up a new node or a workload gets one more.
maxTasksPerNode: 2
# No pull takes a node's image disk past this level. Keep it below the kubelet's thresholds, which are 85 by default.
# 100 turns the guard off.
maxDiskPercent: 83
# The runtime's socket on nodes that have no stowage.dev/runtime-socket annotation. If empty, it follows from each
# node's version strings.
runtimeSocket: ""
# containerd's root folder on nodes that have no stowage.dev/containerd-root annotation. If empty, it is what the node
# last reported, or the usual one for its distribution.
containerdRoot: ""

share:
  # Let the nodes of a job take layers from each other, unless the job or policy says otherwise.
  enabled: true
  # A node that lacks less than this of an image takes it from the registry.
  minSize: 64Mi
  # Where containerd discards layers, this many nodes keep those of each policy's and each lasting ImagePull's images,
  # for nodes that come later.
  copies: 2
  # Let only Stowage's workers reach the port at which a worker serves layers.
  networkPolicy: true

unpack:
  # On containerd 2.2 or later, a worker unpacks this many layers at once, and no more than its node has cores.
  # 1 leaves them in order.
  parallelism: 4

worker:
  priorityClassName: ""
  # Where SELinux is enforcing, spc_t lets the worker reach the socket.
  selinuxType: ""

openshift:
  # Let OpenShift choose the users of unprivileged pods, and let the worker use the privileged SCC, as spc_t.
  enabled: false

imagePull:
  # Let teams pre-pull for themselves. This adds ImagePull to the built-in edit and view roles, and lets the manager
  # create pods in every namespace.
  enabled: false
  # A level of the image disk that ImagePulls do not cross. The lower of this and maxDiskPercent applies.
  maxDiskPercent: 100
  # Fail, or CopyFromNodes: while the registry is down, a node takes an ImagePull's images from nodes that have them.
  ifRegistryFails: Fail

kueue:
  # Serve admission checks. This lets the manager create pods in every namespace.
  enabled: true
  # Limit those pods, and those for ImagePulls, to the helper's shape, with a ValidatingAdmissionPolicy.
  confinePods: true

startupTaint:
  # Let the manager patch nodes, which NodeImagePolicy's startupTaint needs.
  enabled: false

# Eraser's configuration file, as in Eraser's chart. If empty, nothing is cleaned on a schedule.
runtimeConfig: {}
eraser:
  # Exclusion lists are read here, and in the release's namespace.
  exclusionNamespaces: [kube-system]

trivy:
  image: ghcr.io/aquasecurity/trivy:0.70.0
  # Mirrors of Trivy's databases, and a kubernetes.io/dockerconfigjson Secret for them.
  dbRepository: ""
  javaDbRepository: ""
  dbSecret: ""

monitoring:
  serviceMonitor: {enabled: false, labels: {}}
  rules: {enabled: false, labels: {}}
  dashboard: {enabled: false, labels: {}}

crds:
  # Turn this off if something else applies the output of `stowage crds`.
  install: true

# These apply to the manager's pods. The requests cover 1,000 nodes; at 5,000, ask for 72Mi. See docs/benchmarks.md.
resources:
  requests: {cpu: 10m, memory: 32Mi}
  limits: {memory: 256Mi}
priorityClassName: ""
nodeSelector: {kubernetes.io/os: linux}
tolerations: []
affinity: {}
podLabels: {}
podAnnotations: {}
