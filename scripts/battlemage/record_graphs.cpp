// Records SYCL graphs as PyTorch's XPUGraph does, on the mock device, and prints the bytes of VRAM after each stage.
//
// Arguments: a SPIR-V file with the SwiGLU kernel, its work-group size, and the number of graphs.
#include <dlfcn.h>
#include <unistd.h>

#include <fstream>
#include <iostream>
#include <sycl/sycl.hpp>

namespace ext = sycl::ext::oneapi::experimental;

constexpr int KERNELS_IN_A_SEGMENT = 6;  // About half a layer.
constexpr size_t EXCHANGE_BYTES = 4 * 5120 * 2;

static void report(const char *stage) {
    auto vram_bytes = reinterpret_cast<uint64_t (*)()>(dlsym(RTLD_DEFAULT, "mock_vram_bytes"));
    std::cout << stage << " " << vram_bytes() << std::endl;
}

static sycl::kernel load_kernel(const sycl::context &context, const char *path) {
    std::ifstream file(path, std::ios::binary | std::ios::ate);
    std::vector<std::byte> spirv(file.tellg());
    file.seekg(0).read(reinterpret_cast<char *>(spirv.data()), spirv.size());
    auto source = ext::create_kernel_bundle_from_source(context, ext::source_language::spirv, spirv);
    return ext::build(source).ext_oneapi_get_kernel("swiglu_kernel");
}

int main(int, char **arguments) {
    size_t lanes = std::stoul(arguments[2]), count = std::stoul(arguments[3]);
    sycl::queue queue(sycl::gpu_selector_v, sycl::property::queue::in_order());
    sycl::kernel kernel = load_kernel(queue.get_context(), arguments[1]);
    void *input = sycl::malloc_device(EXCHANGE_BYTES, queue), *output = sycl::malloc_device(EXCHANGE_BYTES, queue);
    void *host = sycl::malloc_host(EXCHANGE_BYTES, queue);

    // A segment on the shm link uploads one exchange's result, computes, and downloads its part of the next exchange.
    auto segment = [&] {
        queue.memcpy(input, host, EXCHANGE_BYTES);
        for (int launch = 0; launch < KERNELS_IN_A_SEGMENT; launch++) {
            queue.submit([&](sycl::handler &handler) {
                handler.set_args(input, output, 0);
                handler.parallel_for(sycl::nd_range<1>(lanes, lanes), kernel);
            });
        }
        queue.memcpy(host, output, EXCHANGE_BYTES);
    };
    segment();
    report("eager");

    std::vector<ext::command_graph<ext::graph_state::modifiable>> recorded;
    std::vector<ext::command_graph<ext::graph_state::executable>> executable;
    for (size_t index = 0; index < count; index++) {
        auto &graph = recorded.emplace_back(queue);
        graph.begin_recording(queue);
        segment();
        graph.end_recording();
        executable.push_back(graph.finalize());
    }
    report("instantiated");
    for (size_t index = 0; index < count; index++) executable[index] = recorded[index].finalize();
    report("renewed");
    for (auto &graph : executable) queue.ext_oneapi_graph(graph);
    report("submitted");
    _exit(0);  // The destructors would wait for results, which the mock never writes.
}
