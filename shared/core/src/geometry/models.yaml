# MIG profiles and their legal placements. docs/mig.md says which were read from real cards.
#
# A shape takes `size` memory slices from one of its `starts`. Each model maps its profiles' names
# to shapes, since a name alone fixes none: 1g.10gb is wide on an A100 40GB and narrow on an H100.
shapes:
  1of7: {compute: 1, size: 1, starts: [0, 1, 2, 3, 4, 5, 6]}
  1of7-wide: {compute: 1, size: 2, starts: [0, 2, 4, 6]}
  2of7: {compute: 2, size: 2, starts: [0, 2, 4]}
  3of7: {compute: 3, size: 4, starts: [0, 4]}
  4of7: {compute: 4, size: 4, starts: [0]}
  7of7: {compute: 7, size: 8, starts: [0]}
  1of4: {compute: 1, size: 1, starts: [0, 1, 2, 3]}
  2of4: {compute: 2, size: 2, starts: [0, 2]}
  4of4: {compute: 4, size: 4, starts: [0]}
  1of4-rtx: {compute: 1, size: 3, starts: [0, 3, 6, 9]}
  2of4-rtx: {compute: 2, size: 6, starts: [0, 6]}
  4of4-rtx: {compute: 4, size: 12, starts: [0]}

models:
  - name: a30-24gb
    pci_ids: ["0x20B710DE"]
    mode_change_resets: true
    profiles: {1g.6gb: 1of4, 1g.6gb+me: 1of4, 2g.12gb: 2of4, 2g.12gb+me: 2of4, 4g.24gb: 4of4}
  - name: a100-40gb
    pci_ids: ["0x20B010DE", "0x20B110DE", "0x20F110DE"]
    mode_change_resets: true
    profiles: {1g.5gb: 1of7, 1g.5gb+me: 1of7, 1g.10gb: 1of7-wide, 2g.10gb: 2of7, 3g.20gb: 3of7, 4g.20gb: 4of7, 7g.40gb: 7of7}
  - name: a100-80gb
    pci_ids: ["0x20B210DE", "0x20B510DE"]
    mode_change_resets: true
    profiles: {1g.10gb: 1of7, 1g.10gb+me: 1of7, 1g.20gb: 1of7-wide, 2g.20gb: 2of7, 3g.40gb: 3of7, 4g.40gb: 4of7, 7g.80gb: 7of7}
  - name: h100-80gb
    pci_ids: ["0x233010DE", "0x233110DE"]
    profiles: {1g.10gb: 1of7, 1g.10gb+me: 1of7, 1g.20gb: 1of7-wide, 2g.20gb: 2of7, 3g.40gb: 3of7, 4g.40gb: 4of7, 7g.80gb: 7of7}
  - name: h100-94gb
    pci_ids: ["0x232110DE"]
    profiles: {1g.12gb: 1of7, 1g.12gb+me: 1of7, 1g.24gb: 1of7-wide, 2g.24gb: 2of7, 3g.47gb: 3of7, 4g.47gb: 4of7, 7g.94gb: 7of7}
  - name: h100-96gb
    pci_ids: ["0x233D10DE"]
    profiles: {1g.12gb: 1of7, 1g.12gb+me: 1of7, 1g.24gb: 1of7-wide, 2g.24gb: 2of7, 3g.48gb: 3of7, 4g.48gb: 4of7, 7g.96gb: 7of7}
  - name: gh200-96gb
    pci_ids: ["0x234210DE"]
    profiles: {1g.12gb: 1of7, 1g.12gb+me: 1of7, 1g.24gb: 1of7-wide, 2g.24gb: 2of7, 3g.48gb: 3of7, 4g.48gb: 4of7, 7g.96gb: 7of7}
  - name: gh200-144gb
    pci_ids: ["0x234810DE"]
    profiles: {1g.18gb: 1of7, 1g.18gb+me: 1of7, 1g.36gb: 1of7-wide, 2g.36gb: 2of7, 3g.72gb: 3of7, 4g.72gb: 4of7, 7g.144gb: 7of7}
  - name: h200-141gb
    pci_ids: ["0x233510DE", "0x233B10DE"]
    profiles: {1g.18gb: 1of7, 1g.18gb+me: 1of7, 1g.35gb: 1of7-wide, 2g.35gb: 2of7, 3g.71gb: 3of7, 4g.71gb: 4of7, 7g.141gb: 7of7}
  - name: b200-180gb
    pci_ids: ["0x290110DE"]
    profiles: {1g.23gb: 1of7, 1g.23gb+me: 1of7, 1g.45gb: 1of7-wide, 2g.45gb: 2of7, 3g.90gb: 3of7, 4g.90gb: 4of7, 7g.180gb: 7of7}
  - name: gb200-186gb
    pci_ids: ["0x294110DE"]
    profiles: {1g.23gb: 1of7, 1g.23gb+me: 1of7, 1g.47gb: 1of7-wide, 2g.47gb: 2of7, 3g.93gb: 3of7, 4g.93gb: 4of7, 7g.186gb: 7of7}
  - name: b300-269gb
    pci_ids: ["0x318210DE"]
    profiles: {1g.34gb: 1of7, 1g.34gb+me: 1of7, 1g.67gb: 1of7-wide, 2g.67gb: 2of7, 3g.135gb: 3of7, 4g.135gb: 4of7, 7g.269gb: 7of7}
  - name: rtx-pro-6000-96gb
    pci_ids: ["0x2BB510DE"]
    profiles:
      1g.24gb: 1of4-rtx
      1g.24gb+gfx: 1of4-rtx
      1g.24gb+me: 1of4-rtx
      1g.24gb+me.all: 1of4-rtx
      1g.24gb-me: 1of4-rtx
      2g.48gb: 2of4-rtx
      2g.48gb+gfx: 2of4-rtx
      2g.48gb+me.all: 2of4-rtx
      2g.48gb-me: 2of4-rtx
      4g.96gb: 4of4-rtx
      4g.96gb+gfx: 4of4-rtx
