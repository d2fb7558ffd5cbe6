# Refuse a pod unless its image is signed and has signed provenance. Replace the repository, and paste cosign.pub.
# An image must pass every policy, but only one authority of each. So the signature and the provenance have one each.
# The controller checks only namespaces with the label policy.sigstore.dev/include=true.
#
# For keyless signatures, replace `key` in both policies with this entry:
#   - keyless:
#       url: https://fulcio.sigstore.dev
#       identities:
#         - issuer: https://token.actions.githubusercontent.com
#           subject: https://github.com/TEAM/REPOSITORY/.github/workflows/device.yml@refs/heads/main
#     ctlog:
#       url: https://rekor.sigstore.dev
apiVersion: policy.sigstore.dev/v1beta1
kind: ClusterImagePolicy
metadata:
  name: vllm-signature
spec:
  images:
    - glob: registry.example.com/team/vllm@*
  authorities:
    - key:
        data: |
          -----BEGIN PUBLIC KEY-----
          ...
          -----END PUBLIC KEY-----
---
apiVersion: policy.sigstore.dev/v1beta1
kind: ClusterImagePolicy
metadata:
  name: vllm-provenance
spec:
  images:
    - glob: registry.example.com/team/vllm@*
  authorities:
    - key:
        data: |
          -----BEGIN PUBLIC KEY-----
          ...
          -----END PUBLIC KEY-----
      attestations:
        - name: provenance
          predicateType: https://slsa.dev/provenance/v1
          policy:
            type: cue
            data: |
              predicate: buildDefinition: buildType: "urn:vllm-kiln:build:v1"
