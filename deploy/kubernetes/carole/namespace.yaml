apiVersion: v1
kind: Namespace
metadata:
  name: moose-carole
  labels: {moose/role: party}
