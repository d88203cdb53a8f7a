// SAC on Pendulum, tuned for the time to a good policy: one gradient step per environment step.
#include "common.h"

namespace sac = rlt::rl::algorithms::sac;

struct SacParameters : sac::loop::core::DefaultParameters<Float32, Index, Pendulum> {
    struct SAC_PARAMETERS : sac::DefaultParameters<Float32, Index, Pendulum::ACTION_DIM> {
        static constexpr Index ACTOR_BATCH_SIZE = 64;
        static constexpr Index CRITIC_BATCH_SIZE = 64;
        static constexpr float GAMMA = 0.98;
        static constexpr float CRITIC_POLYAK = 0.98;
        static constexpr float ALPHA = 0.5;  // Initial entropy coefficient.
    };
    struct Adam : AdamDefaults {
        static constexpr float ALPHA = 5e-3;  // Learning rate.
    };
    struct EntropyCoefficientAdam : AdamDefaults {
        static constexpr float ALPHA = 1e-3;  // Learning rate.
    };
    using ACTOR_OPTIMIZER_PARAMETERS = Adam;
    using CRITIC_OPTIMIZER_PARAMETERS = Adam;
    using ALPHA_OPTIMIZER_PARAMETERS = EntropyCoefficientAdam;

    static constexpr Index ACTOR_HIDDEN_DIM = HIDDEN_SIZE;
    static constexpr Index CRITIC_HIDDEN_DIM = HIDDEN_SIZE;
    static constexpr Index N_WARMUP_STEPS = 64;
    static constexpr Index N_WARMUP_STEPS_CRITIC = N_WARMUP_STEPS;
    static constexpr Index N_WARMUP_STEPS_ACTOR = N_WARMUP_STEPS;
    static constexpr Index REPLAY_BUFFER_CAP = 10000;
    static constexpr Index STEP_LIMIT = std::numeric_limits<Index>::max();  // run_benchmark ends the loop.
    static constexpr bool COLLECT_EPISODE_STATS = false;
};

int main(int argc, char** argv) {
    using Config = sac::loop::core::Config<Float32, Index, Rng, Pendulum, SacParameters>;
    return run_benchmark<Config>(argc, argv, SacParameters::N_ENVIRONMENTS);
}
