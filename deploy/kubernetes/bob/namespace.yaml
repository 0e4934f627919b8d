apiVersion: v1
kind: Namespace
metadata:
  name: moose-bob
  labels: {moose/role: party}
