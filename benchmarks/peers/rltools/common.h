// Types, timing and evaluation shared by sac.cpp and ppo.cpp. rltools_peer.py supplies the compiler flags.
#pragma once

// The order matters: the OpenBLAS overloads of the dense layer must be declared before the models and algorithms.
#include <rl_tools/operations/cpu_mux.h>
#include <rl_tools/nn/optimizers/adam/instance/operations_generic.h>
#include <rl_tools/nn/operations_cpu_mux.h>
#include <rl_tools/nn/layers/sample_and_squash/operations_generic.h>
#include <rl_tools/nn/layers/standardize/operations_generic.h>
#include <rl_tools/nn_models/mlp/operations_generic.h>
#include <rl_tools/nn_models/mlp_unconditional_stddev/operations_generic.h>
#include <rl_tools/nn_models/sequential/operations_generic.h>
#include <rl_tools/rl/environments/pendulum/operations_generic.h>
// Qualified calls in the templates below resolve only to overloads that are already declared.
#include <rl_tools/rl/algorithms/ppo/loop/core/operations_generic.h>
#include <rl_tools/rl/algorithms/sac/loop/core/operations_generic.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <memory>

namespace rlt = rl_tools;

using Device = rlt::devices::DEVICE_FACTORY<>;
using Index = Device::index_t;
using Float32 = rlt::numeric_types::Policy<float>;
using Rng = rlt::devices::random::CPU::ENGINE<>;
using Pendulum = rlt::rl::environments::Pendulum<rlt::rl::environments::pendulum::Specification<float, Index>>;
using AdamDefaults = rlt::nn::optimizers::adam::DEFAULT_PARAMETERS_TENSORFLOW<Float32>;

constexpr Index HIDDEN_SIZE = 32;
constexpr Index EVALUATION_EPISODE_COUNT = 1000;
constexpr Index EVALUATION_SEED = 1000003;

// Return the mean undiscounted return of the deterministic policy. Every call uses the same initial states, drawn
// from Pendulum-v1's distribution: angle uniform in [-pi, pi], angular velocity uniform in [-1, 1].
template <typename Actor>
double evaluate_policy(Device& device, Actor& actor) {
    constexpr Index BATCH_SIZE = 50;
    static_assert(EVALUATION_EPISODE_COUNT % BATCH_SIZE == 0);
    using ObservationShape = rlt::tensor::Shape<Index, 1, BATCH_SIZE, Pendulum::Observation::DIM>;
    using ActionShape = rlt::tensor::Shape<Index, 1, BATCH_SIZE, Pendulum::ACTION_DIM>;

    rlt::Tensor<rlt::tensor::Specification<float, Index, ObservationShape>> observations;
    rlt::Tensor<rlt::tensor::Specification<float, Index, ActionShape>> actions;
    typename Actor::template CHANGE_BATCH_SIZE<Index, BATCH_SIZE>::template Buffer<> workspace;
    rlt::malloc(device, observations);
    rlt::malloc(device, actions);
    rlt::malloc(device, workspace);
    auto observation_matrix = rlt::matrix_view(device, observations);
    auto action_matrix = rlt::matrix_view(device, actions);

    Pendulum env;
    Pendulum::Parameters parameters;
    Rng rng;
    rlt::init(device, rng, EVALUATION_SEED);

    double total_reward = 0;
    for (Index batch = 0; batch < EVALUATION_EPISODE_COUNT / BATCH_SIZE; batch++) {
        Pendulum::State states[BATCH_SIZE];
        for (auto& state : states) {
            rlt::sample_initial_state(device, env, parameters, state, rng);
        }
        for (Index step = 0; step < Pendulum::EPISODE_STEP_LIMIT; step++) {
            for (Index lane = 0; lane < BATCH_SIZE; lane++) {
                auto observation = rlt::row(device, observation_matrix, lane);
                rlt::observe(device, env, parameters, states[lane], Pendulum::Observation{}, observation, rng);
            }
            rlt::evaluate(device, actor, observations, actions, workspace, rng, rlt::Mode<rlt::mode::Evaluation<>>{});
            for (Index lane = 0; lane < BATCH_SIZE; lane++) {
                // Gymnasium computes the control cost from the clipped torque; rlt::reward does not clip it.
                auto action = rlt::row(device, action_matrix, lane);
                rlt::set(action, 0, 0, std::clamp(rlt::get(action, 0, 0), -1.0f, 1.0f));
                Pendulum::State next_state;
                rlt::step(device, env, parameters, states[lane], action, next_state, rng);
                total_reward += rlt::reward(device, env, parameters, states[lane], action, next_state, rng);
                states[lane] = next_state;
            }
        }
    }
    rlt::free(device, workspace);
    rlt::free(device, actions);
    rlt::free(device, observations);
    return total_reward / EVALUATION_EPISODE_COUNT;
}

// Parse "STEPS SEED", train, and print "seconds steps score". One iteration of the training loop takes
// steps_per_iteration environment steps. Allocation, initialization and evaluation are not timed.
template <typename Config>
int run_benchmark(int argc, char** argv, Index steps_per_iteration) {
    if (argc != 3) {
        std::fprintf(stderr, "usage: %s STEPS SEED\n", argv[0]);
        return EXIT_FAILURE;
    }
    const Index steps = std::strtoull(argv[1], nullptr, 10);
    const Index seed = std::strtoull(argv[2], nullptr, 10);
    const Index iteration_count = (steps + steps_per_iteration - 1) / steps_per_iteration;

    Device device;
    rlt::init(device);
    auto state = std::make_unique<typename Config::template State<Config>>();
    rlt::malloc(device, *state);
    rlt::init(device, *state, seed);

    const auto start = std::chrono::steady_clock::now();
    for (Index iteration = 0; iteration < iteration_count; iteration++) {
        rlt::step(device, *state);
    }
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;

    const double score = evaluate_policy(device, rlt::get_actor(*state));
    std::printf("%.9f %zu %.6f\n", elapsed.count(), state->step * steps_per_iteration, score);
    rlt::free(device, *state);
    return EXIT_SUCCESS;
}
