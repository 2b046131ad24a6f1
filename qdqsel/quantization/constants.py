"""The numbers that steer the search, each with its reason. Work is in the seconds of `htp.costs.Work`."""

# The race between candidates
PROOFS = 4  # for one candidate. Each is a run of the gates, which takes long
IMPROVEMENTS = 10  # before each proof: edits, a few widenings and a few rounds of promotions
# Promotions cost time. So a candidate that is this many decibels short, once its weights are edited, is only searched
# while it takes this share of the others' time.
LEAST_WIN = {18: 0.5, 12: 0.8, 0: 0.95}
HOPELESS_IN_8_BITS = 18  # decibels. Nearly all of it would become u16, which is a candidate already
WORTH_TWICE_THE_SPEED = 300  # of work in a search. A cheaper one need only promise that much less
TRIALS = 100  # runs of the simulation in a search, as a rule
LONG_SEARCH = 60  # of work. Before such a one, a candidate that needs none is proven, so that there is a result
FAR_SLOWER = 5  # times the fastest, at which a candidate is only a last resort
GAIN_OF_EDITS = 6  # decibels that better rounding of the weights gives, as a rule
LONG_COMPILING = 20  # of work, beyond which the gain of the other mode, or of split heads, is not worth finding out
OTHER_MODE = 0.8  # of the time, at best, in the compiler's other finalization mode

# Goals
SPARE = 3  # decibels over a floor that are sought on the CPU, since the exam's worst sample may be worse than ours
METRIC_STEP = 3  # decibels that are sought at a time while a metric is short, since it does not say how many it needs
ABOVE_SUSPICION = 10  # decibels over the floor, with which no fault of the HTP is worth a search
LEAST_AGREEMENT = 0.95  # of labels, which leaves room above the exam's limits
TOSS_UP_DB = 20  # with scores this much better than their goal, labels that still differ were too close to call
FEATURES_UNDER_TARGET = 10  # decibels. A target is for the whole output, of which the poorest feature has much less
LESS_FOR_WIDE_FEATURES = 10  # decibels, for those that are read together, as an embedding's are
MOST_FEATURE_GOALS = 16  # that the simulation follows at a time
SATURATED = 0.1  # the mean of 1 - p, weighted by p, under which probabilities hide their logits' error
MOST_LOUDNESS = 10  # decibels by which large logits may raise their goal. More would call for floats

# Samples
SEEN_WORK = 0.5  # of one pass over calibration samples, which every candidate makes
FEWEST_SEEN = 4  # of those: the extremes of inputs and of outputs
MOST_SCORED = 200  # samples for a metric of ours, which then resolves half a percent
TRIAL_WORK = 0.4  # of one run of the simulation, of which a search makes dozens
FEWEST_IN_TRIAL, MOST_TRIAL_WORK = 3, 1.5  # samples, unless they take this much

# Improving a recipe
RAISE_MARGIN = 1  # decibels beyond what was missing, where the simulation did not foresee that
FIRST_MARGIN = 0.5  # decibels, since the simulation only resembles the real graph
LARGEST_RAISE = 10  # decibels at a time: a larger shortfall is no matter of noise
LEAST_GAIN = 0.1  # decibels, for an edit to be kept. Less is chance
SHORTER_TAILS = (4, 1)  # times a range
OVERRUN_DB = 3  # by which tuning samples must fare worse than calibration's, to tell of ranges that are overrun

# Promotions
TRUSTED = 0.1  # of the noise that was ranked. The ranking is too rough for what is left below that
LEFT_FOR_16_BITS = 0.5  # of the noise allowed, once floats are needed at all
MOST_IN_FLOAT = 0.25  # of all units: past that, the model is no longer a quantized one
FEW_IN_FLOAT = 12  # units, which any model may have: enough for an audio front end
MOST_WITHDRAWALS = 16  # floats that are tried without, at a run of the simulation each
