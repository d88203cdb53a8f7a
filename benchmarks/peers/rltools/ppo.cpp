// PPO on Pendulum, for the cost of a step: rollouts of 2,048 steps, 3 epochs, minibatches of 256.
#include "common.h"

namespace ppo = rlt::rl::algorithms::ppo;

constexpr Index ROLLOUT_SIZE = 2048;

struct PpoParameters : ppo::loop::core::DefaultParameters<Float32, Index, Pendulum> {
    static constexpr Index BATCH_SIZE = 256;
    struct PPO_PARAMETERS : ppo::DefaultParameters<Float32, Index, BATCH_SIZE> {
        static constexpr Index N_EPOCHS = 3;
        static constexpr float GAMMA = 0.95;
        static constexpr float INITIAL_ACTION_STD = 2;
        static constexpr float ACTION_ENTROPY_COEFFICIENT = 0;
    };
    struct OPTIMIZER_PARAMETERS : AdamDefaults {
        static constexpr float ALPHA = 1e-3;  // Learning rate.
    };

    static constexpr Index ACTOR_HIDDEN_DIM = HIDDEN_SIZE;
    static constexpr Index CRITIC_HIDDEN_DIM = HIDDEN_SIZE;
    static constexpr Index N_ENVIRONMENTS = 64;  // The cost of a step is within 2% from 16 to 128.
    static constexpr Index ON_POLICY_RUNNER_STEPS_PER_ENV = ROLLOUT_SIZE / N_ENVIRONMENTS;
    static constexpr Index EPISODE_STEP_LIMIT = Pendulum::EPISODE_STEP_LIMIT;
    static constexpr Index STEP_LIMIT = std::numeric_limits<Index>::max();  // run_benchmark ends the loop.
};

int main(int argc, char** argv) {
    using Config = ppo::loop::core::Config<Float32, Index, Rng, Pendulum, PpoParameters>;
    return run_benchmark<Config>(argc, argv, ROLLOUT_SIZE);
}
