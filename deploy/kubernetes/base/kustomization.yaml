apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [statefulset.yaml, service.yaml, networkpolicy.yaml]
labels:
  - pairs: {app.kubernetes.io/name: moose}
    includeSelectors: true
configMapGenerator:
  - name: moose-config
    files: [worker.toml]
generatorOptions:
  disableNameSuffixHash: true  # workers read changed files in place, without a restart
