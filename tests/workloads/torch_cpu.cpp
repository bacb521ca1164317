// The outline of PyTorch's autograd engine, with its symbol names: `execute` queues work for a
// device thread, and blocks until that thread has launched it.
#include <condition_variable>
#include <memory>
#include <thread>
#include <vector>

#include "gpu.h"

namespace at {
struct Tensor {};
} // namespace at

namespace torch::autograd {
struct Edge {
    CUfunction function;
};
using edge_list = std::vector<Edge>;
using variable_list = std::vector<at::Tensor>;

struct GraphTask;
struct ReadyQueue {
    std::mutex mutex;
    std::condition_variable changed;
    const edge_list *work = nullptr;
};

struct Engine {
    FRAME virtual variable_list execute(const edge_list &roots, const variable_list &inputs,
                                        bool keep_graph, bool create_graph, bool accumulate_grad,
                                        const edge_list &outputs);
    FRAME virtual void thread_init(int device, const std::shared_ptr<ReadyQueue> &, bool increment);
    FRAME virtual void thread_main(const std::shared_ptr<GraphTask> &);
    FRAME void evaluate_function(const Edge &);

    std::shared_ptr<ReadyQueue> queue;
};

variable_list Engine::execute(const edge_list &roots, const variable_list &, bool, bool, bool,
                              const edge_list &) {
    if (!queue) {
        queue = std::make_shared<ReadyQueue>();
        std::thread(&Engine::thread_init, this, 0, queue, true).detach();
    }
    std::unique_lock lock(queue->mutex);
    queue->work = &roots;
    queue->changed.notify_all();
    queue->changed.wait(lock, [this] { return !queue->work; });
    return {};
}

void Engine::thread_init(int device, const std::shared_ptr<ReadyQueue> &, bool) {
    use_device(device);
    thread_main(nullptr);
}

void Engine::thread_main(const std::shared_ptr<GraphTask> &) {
    std::unique_lock lock(queue->mutex);
    for (;;) {
        queue->changed.wait(lock, [this] { return queue->work; });
        for (const Edge &edge : *queue->work) evaluate_function(edge);
        queue->work = nullptr;
        queue->changed.notify_all();
    }
}

void Engine::evaluate_function(const Edge &edge) { LAUNCH(edge.function, 1000); }
} // namespace torch::autograd

extern "C" FRAME void run_backward(int kernels) {
    using namespace torch::autograd;
    static Engine *engine = new Engine;
    engine->execute(edge_list(kernels, {kernel("gradient")}), {}, false, false, true, {});
}
