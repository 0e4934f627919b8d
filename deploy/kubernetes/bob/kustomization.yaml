apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: moose-bob
resources: [namespace.yaml, ../base]
labels:
  - {pairs: {moose/party: bob}, includeTemplates: true}
configMapGenerator:
  - {name: moose-config, behavior: merge, files: [policy.toml, policy.approved.json], options: {disableNameSuffixHash: true}}
