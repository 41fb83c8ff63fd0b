// A library to preload, which answers for the Linux kernel's xe driver inside one process, as an Arc Pro B70.
//
// Intel's user-mode driver then makes its real decisions, but nothing is computed. The device file is an anonymous
// file in memory, whose ranges back the buffers. A real card's device file is never opened.
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <drm/xe_drm.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define DEVICE_FOLDER "/dev/dri"
#define DEVICE_FILE DEVICE_FOLDER "/renderD128"
#define B70_DEVICE_ID 0xe223
#define VRAM_BYTES (32656ull << 20)
#define SYSTEM_REGION 1 // Bits in a mask of memory regions.
#define VRAM_REGION 2
#define MAX_BUFFERS (1 << 20)

static struct { uint64_t offset, vram_bytes; } buffers[MAX_BUFFERS];
static _Atomic uint32_t last_handle;
static _Atomic uint64_t file_end, vram_bytes;
static int device_fd = -1;

// Returns the size of all live buffers that the driver has placed in VRAM.
uint64_t mock_vram_bytes(void) { return vram_bytes; }

static int fail(int error) {
    errno = error;
    return -1;
}

static int is_device_path(const char *path) { return strncmp(path, DEVICE_FOLDER, strlen(DEVICE_FOLDER)) == 0; }

// The driver opens the device several times, so descriptors are compared by their file.
static int is_device(int fd) {
    struct stat given, device;
    if (device_fd < 0 || fstat(fd, &given) || fstat(device_fd, &device)) return 0;
    return given.st_dev == device.st_dev && given.st_ino == device.st_ino;
}

// The driver asks twice: first for the answer's size, then for the answer.
static int answer(struct drm_xe_device_query *query, const void *data, uint32_t size) {
    if (query->size) memcpy((void *)query->data, data, size);
    query->size = size;
    return 0;
}

// Answers with a list, which starts with its length in 8 bytes.
static int answer_list(struct drm_xe_device_query *query, const void *items, uint32_t size, uint64_t count) {
    char list[sizeof count + size];
    memcpy(list, &count, sizeof count);
    memcpy(list + sizeof count, items, size);
    return answer(query, list, sizeof list);
}
#define ANSWER_LIST(query, items) answer_list(query, items, sizeof items, sizeof items / sizeof *items)

static int describe_device(struct drm_xe_device_query *query) {
    struct drm_xe_engine engines[] = {
        {{DRM_XE_ENGINE_CLASS_RENDER}}, {{DRM_XE_ENGINE_CLASS_COPY}}, {{DRM_XE_ENGINE_CLASS_COMPUTE}},
    };
    struct drm_xe_mem_region regions[] = {
        {.mem_class = DRM_XE_MEM_REGION_CLASS_SYSMEM, .instance = 0, .min_page_size = 4096, .total_size = 64ull << 30},
        {.mem_class = DRM_XE_MEM_REGION_CLASS_VRAM, .instance = 1, .min_page_size = 65536, .total_size = VRAM_BYTES,
         .used = vram_bytes, .cpu_visible_size = VRAM_BYTES},
    };
    uint64_t config[] = {
        [DRM_XE_QUERY_CONFIG_REV_AND_DEVICE_ID] = B70_DEVICE_ID,
        [DRM_XE_QUERY_CONFIG_FLAGS] = DRM_XE_QUERY_CONFIG_FLAG_HAS_VRAM,
        [DRM_XE_QUERY_CONFIG_MIN_ALIGNMENT] = 65536,
        [DRM_XE_QUERY_CONFIG_VA_BITS] = 48,
        [DRM_XE_QUERY_CONFIG_MAX_EXEC_QUEUE_PRIORITY] = 2,
    };
    struct drm_xe_gt tiles[] = {
        {.type = DRM_XE_QUERY_GT_TYPE_MAIN, .reference_clock = 19200000, .near_mem_regions = VRAM_REGION,
         .far_mem_regions = SYSTEM_REGION, .ip_ver_major = 20, .ip_ver_minor = 2},
    };
    // 32 Xe cores of 8 vector engines each.
    struct { uint16_t gt_id, type; uint32_t num_bytes; uint64_t mask; } topology[] = {
        {0, DRM_XE_TOPO_DSS_GEOMETRY, 8, 0xffffffff}, {0, DRM_XE_TOPO_DSS_COMPUTE, 8, 0xffffffff},
        {0, DRM_XE_TOPO_L3_BANK, 8, 0xffff}, {0, DRM_XE_TOPO_SIMD16_EU_PER_DSS, 8, 0xff},
    };
    switch (query->query) {
    case DRM_XE_DEVICE_QUERY_ENGINES: return ANSWER_LIST(query, engines);
    case DRM_XE_DEVICE_QUERY_MEM_REGIONS: return ANSWER_LIST(query, regions);
    case DRM_XE_DEVICE_QUERY_CONFIG: return ANSWER_LIST(query, config);
    case DRM_XE_DEVICE_QUERY_GT_LIST: return ANSWER_LIST(query, tiles);
    case DRM_XE_DEVICE_QUERY_GT_TOPOLOGY: return answer(query, topology, sizeof topology);
    default: return fail(EINVAL);
    }
}

static int create_buffer(struct drm_xe_gem_create *request) {
    if ((request->handle = ++last_handle) >= MAX_BUFFERS) return fail(ENOMEM);
    buffers[request->handle].offset = (file_end += request->size) - request->size;
    buffers[request->handle].vram_bytes = request->placement & VRAM_REGION ? request->size : 0;
    vram_bytes += buffers[request->handle].vram_bytes;
    return 0;
}

static int device_ioctl(unsigned long request, void *argument) {
    switch (request) {
    case DRM_IOCTL_VERSION:
        strncpy(((struct drm_version *)argument)->name, "xe", ((struct drm_version *)argument)->name_len);
        return 0;
    case DRM_IOCTL_XE_DEVICE_QUERY: return describe_device(argument);
    case DRM_IOCTL_XE_GEM_CREATE: return create_buffer(argument);
    case DRM_IOCTL_GEM_CLOSE:
        vram_bytes -= buffers[((struct drm_gem_close *)argument)->handle].vram_bytes;
        return 0;
    case DRM_IOCTL_XE_GEM_MMAP_OFFSET: {
        struct drm_xe_gem_mmap_offset *mapping = argument;
        if (mapping->flags) return fail(EINVAL);
        mapping->offset = buffers[mapping->handle].offset;
        return 0;
    }
    case DRM_IOCTL_XE_VM_CREATE:
        ((struct drm_xe_vm_create *)argument)->vm_id = ++last_handle;
        return 0;
    case DRM_IOCTL_XE_EXEC_QUEUE_CREATE:
        ((struct drm_xe_exec_queue_create *)argument)->exec_queue_id = ++last_handle;
        return 0;
    case DRM_IOCTL_XE_WAIT_USER_FENCE: { // All work counts as finished at once.
        struct drm_xe_wait_user_fence *wait = argument;
        *(uint64_t *)wait->addr = wait->value;
        return 0;
    }
    case DRM_IOCTL_XE_VM_BIND:
    case DRM_IOCTL_XE_VM_DESTROY:
    case DRM_IOCTL_XE_EXEC:
    case DRM_IOCTL_XE_EXEC_QUEUE_DESTROY:
    case DRM_IOCTL_XE_EXEC_QUEUE_GET_PROPERTY: return 0;
    default: return fail(EINVAL);
    }
}

int ioctl(int fd, unsigned long request, ...) {
    va_list rest;
    va_start(rest, request);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    if (is_device(fd)) return device_ioctl(request, argument);
    int (*real)(int, unsigned long, ...) = dlsym(RTLD_NEXT, "ioctl");
    return real(fd, request, argument);
}

int open(const char *path, int flags, ...) {
    if (strcmp(path, DEVICE_FILE) == 0) {
        if (device_fd < 0) device_fd = memfd_create("mock B70", MFD_CLOEXEC);
        return ftruncate(device_fd, 1ull << 40) ? -1 : dup(device_fd); // The file takes memory only where it is written.
    }
    if (is_device_path(path)) return fail(ENOENT);
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    return openat(AT_FDCWD, path, flags, mode);
}
int open64(const char *path, int flags, ...) __attribute__((alias("open")));

// Hides the machine's own cards, so that the driver tries DEVICE_FILE.
DIR *opendir(const char *path) {
    if (is_device_path(path)) {
        errno = ENOENT;
        return NULL;
    }
    DIR *(*real)(const char *) = dlsym(RTLD_NEXT, "opendir");
    return real(path);
}
