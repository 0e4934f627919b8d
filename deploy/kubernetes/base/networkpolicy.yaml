# Namespaces are chosen by their label moose/role. For a party or a broker outside the cluster, add an ipBlock.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: moose
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: moose}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - namespaceSelector:
            matchExpressions: [{key: moose/role, operator: In, values: [party, client]}]
      ports: [{port: 50000}, {port: 50002}]
    - from: [{namespaceSelector: {matchLabels: {moose/role: monitoring}}}]
      ports: [{port: 9090}]
  egress:
    - to: [{namespaceSelector: {matchLabels: {moose/role: party}}}]
      ports: [{port: 50000}, {port: 50002}]
    - to: [{namespaceSelector: {matchLabels: {moose/role: broker}}}]
      ports: [{port: 1883}, {port: 8883}]
    - to: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: kube-system}}}]
      ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
