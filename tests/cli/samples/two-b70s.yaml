# The system files of a desktop with two Arc Pro B70s. They are written from the kernel's documented formats
# (Documentation/PCI/sysfs-pci.rst, ABI/testing/sysfs-bus-pci and sysfs-kernel-iommu_groups), not taken from a machine.
# The first card is in a PCIe 5.0 x16 slot. The second is behind the chipset, and has no Resizable BAR.
devices:
  # The path under /sys/devices/pci0000:00: [vendor, device, class, current speed, current width, max speed, max width]
  "0000:00:02.0": ["0x8086", "0xa780", "0x030000", "Unknown", "0", "Unknown", "255"]
  "0000:00:01.0": ["0x8086", "0xa70d", "0x060400", "32.0 GT/s PCIe", "16", "32.0 GT/s PCIe", "16"]
  "0000:00:01.0/0000:01:00.0": ["0x8086", "0xe2ff", "0x060400", "32.0 GT/s PCIe", "16", "32.0 GT/s PCIe", "16"]
  "0000:00:01.0/0000:01:00.0/0000:02:01.0": ["0x8086", "0xe2f0", "0x060400", "2.5 GT/s PCIe", "1", "2.5 GT/s PCIe", "1"]
  "0000:00:01.0/0000:01:00.0/0000:02:01.0/0000:03:00.0":
    ["0x8086", "0xe223", "0x030000", "2.5 GT/s PCIe", "1", "2.5 GT/s PCIe", "1"]
  "0000:00:06.0": ["0x8086", "0xa74d", "0x060400", "16.0 GT/s PCIe", "4", "16.0 GT/s PCIe", "4"]
  "0000:00:06.0/0000:05:00.0": ["0x1022", "0x43f4", "0x060400", "16.0 GT/s PCIe", "4", "16.0 GT/s PCIe", "4"]
  "0000:00:06.0/0000:05:00.0/0000:06:00.0": ["0x1022", "0x43f5", "0x060400", "16.0 GT/s PCIe", "8", "16.0 GT/s PCIe", "8"]
  "0000:00:06.0/0000:05:00.0/0000:06:00.0/0000:07:00.0":
    ["0x8086", "0xe2ff", "0x060400", "16.0 GT/s PCIe", "8", "32.0 GT/s PCIe", "16"]
  "0000:00:06.0/0000:05:00.0/0000:06:00.0/0000:07:00.0/0000:08:01.0":
    ["0x8086", "0xe2f0", "0x060400", "2.5 GT/s PCIe", "1", "2.5 GT/s PCIe", "1"]
  "0000:00:06.0/0000:05:00.0/0000:06:00.0/0000:07:00.0/0000:08:01.0/0000:09:00.0":
    ["0x8086", "0xe223", "0x030000", "2.5 GT/s PCIe", "1", "2.5 GT/s PCIe", "1"]

files:
  bus/pci/devices/0000:03:00.0/resource: |
    0x0000004800000000 0x0000004800ffffff 0x000000000014220c
    0x0000000000000000 0x0000000000000000 0x0000000000000000
    0x0000004000000000 0x00000047ffffffff 0x000000000014220c
    0x0000000000000000 0x0000000000000000 0x0000000000000000
    0x0000000000000000 0x0000000000000000 0x0000000000000000
    0x0000000000000000 0x0000000000000000 0x0000000000000000
    0x0000000084000000 0x00000000841fffff 0x0000000000046200
  # The last line is the window of the card's virtual functions, which is not one of its six BARs.
  bus/pci/devices/0000:09:00.0/resource: |
    0x0000000082000000 0x0000000082ffffff 0x000000000014220c
    0x0000000000000000 0x0000000000000000 0x0000000000000000
    0x00000000a0000000 0x00000000afffffff 0x000000000014220c
    0x0000000000000000 0x0000000000000000 0x0000000000000000
    0x0000000000000000 0x0000000000000000 0x0000000000000000
    0x0000000000000000 0x0000000000000000 0x0000000000000000
    0x0000000083000000 0x00000000831fffff 0x0000000000046200
    0x0000005000000000 0x00000051ffffffff 0x000000000014220c
  kernel/iommu_groups/14/type: DMA-FQ
  kernel/iommu_groups/19/type: identity
  bus/pci/drivers/xe/uevent: ""
  devices/system/edac/mc/mc0/ce_count: "0"
  devices/system/edac/mc/mc0/ue_count: "0"

links:
  bus/pci/devices/0000:03:00.0/iommu_group: kernel/iommu_groups/14
  bus/pci/devices/0000:09:00.0/iommu_group: kernel/iommu_groups/19
  bus/pci/devices/0000:03:00.0/driver: bus/pci/drivers/xe
  bus/pci/devices/0000:09:00.0/driver: bus/pci/drivers/xe

programs:
  dmesg: |
    [    0.000000] Command line: root=UUID=5b1c quiet
    [    1.204551] usb 1-4: SerialNumber: 04A1C9
    [    4.113020] xe 0000:03:00.0: [drm] Found battlemage (device ID e223) discrete display version 14.01
    [    4.120473] xe 0000:09:00.0: [drm] Small BAR device
    [    4.900112] pcieport 0000:00:01.0: AER: enabled with IRQ 122
    [  811.402210] xe 0000:03:00.0: [drm] Tile0: GT0: Engine reset: engine_class=ccs, logical_mask: 0x1, guc_id=12
    [  811.500931] DMAR: [DMA Read NO_PASID] Request device [03:00.0] fault addr 0x7f000 [fault reason 0x06] PTE Read access is not set
    [  900.120000] nvme 0000:0b:00.0: PCIe Bus Error: severity=Correctable, type=Physical Layer
  journalctl --dmesg --quiet --no-pager --no-hostname --lines=20000 --boot=-1: |
    Mar 02 09:14:07 kernel: pcieport 0000:07:00.0: PCIe Bus Error: severity=Uncorrectable (Fatal), type=Data Link Layer
  xpu-smi discovery -j: |
    {"device_list": [{"device_id": 0, "pci_bdf_address": "0000:03:00.0"}, {"device_id": 1, "pci_bdf_address": "0000:09:00.0"}]}
  xpu-smi config -d 0 -j: |
    {"device_id": 0, "memory_ecc_current_state": "enabled", "memory_ecc_pending_state": "disabled"}
  xpu-smi config -d 1 -j: |
    {"device_id": 1, "memory_ecc_current_state": "disabled", "memory_ecc_pending_state": "disabled"}
