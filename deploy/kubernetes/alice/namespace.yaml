apiVersion: v1
kind: Namespace
metadata:
  name: moose-alice
  labels: {moose/role: party}
