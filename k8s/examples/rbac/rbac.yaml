# The permissions that `chronorec submit` and `chronorec jobs` require. Training pods require none.
apiVersion: v1
kind: ServiceAccount
metadata: {name: chronorec-submitter}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: chronorec-submitter}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, get, list, delete]}
  - {apiGroups: [""], resources: [services], verbs: [create, delete]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [create, deletecollection]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: chronorec-submitter}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: chronorec-submitter}
subjects: [{kind: ServiceAccount, name: chronorec-submitter}]
