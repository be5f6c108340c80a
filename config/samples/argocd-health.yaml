# Health checks for Argo CD. Merge them into its settings:
#   kubectl -n argocd patch configmap argocd-cm --patch-file config/samples/argocd-health.yaml
data:
  resource.customizations.health.stowage.dev_NodeImagePolicy: |
    local status = obj.status or {}
    local conditions = {}
    for _, condition in ipairs(status.conditions or {}) do
      conditions[condition.type] = condition
    end
    local ready, stalled = conditions.Ready, conditions.Stalled
    if ready == nil or status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "Waiting for Stowage"}
    elseif obj.spec.suspend then
      return {status = "Suspended", message = ready.message}
    elseif stalled ~= nil and stalled.status == "True" then
      return {status = "Degraded", message = stalled.message}
    elseif ready.status == "True" then
      return {status = "Healthy", message = ready.message}
    elseif ready.reason == "NodesPending" then
      return {status = "Progressing", message = ready.message}
    end
    return {status = "Degraded", message = ready.message}
  resource.customizations.health.stowage.dev_ImagePull: |
    local status = obj.status or {}
    local conditions = {}
    for _, condition in ipairs(status.conditions or {}) do
      conditions[condition.type] = condition
    end
    local ready, stalled = conditions.Ready, conditions.Stalled
    if ready == nil or status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "Waiting for Stowage"}
    elseif stalled ~= nil and stalled.status == "True" then
      return {status = "Degraded", message = stalled.message}
    elseif ready.status == "True" then
      return {status = "Healthy", message = ready.message}
    end
    return {status = "Progressing", message = ready.message}
  resource.customizations.health.eraser.sh_ImageJob: |
    local status = obj.status or {}
    local health = {status = "Progressing", message = "Waiting for Stowage"}
    for _, condition in ipairs(status.conditions or {}) do
      if condition.type == "Progressing" then
        health.message = condition.message
        if condition.reason == "Paused" then
          health.status = "Suspended"
        end
      end
    end
    if status.phase == "Completed" then
      health.status = "Healthy"
    elseif status.phase == "Failed" then
      health.status = "Degraded"
    end
    return health
