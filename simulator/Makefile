# Builds the runtime, and a module for each of the kernels' source files. The tests run this.

OUT ?= ../target/tmp/simulator
CSRC ?= ../csrc

# A fiber's stack is small, so symbols are bound at load time and every frame is bounded.
CXXFLAGS := -std=c++20 -fPIC -fvisibility=hidden -g1 -MMD -MP -Iinclude -I$(CSRC) \
	-Werror=stack-usage=3072 -Wno-attributes
LDFLAGS := -shared -Wl,-z,now
# A GPU faults on a misaligned access, and gives other results than a CPU for too long a shift.
KERNEL_FLAGS := -O1 -fno-strict-aliasing -ffp-contract=off \
	-fsanitize=alignment,shift-exponent -fno-sanitize-recover \
	$(if $(filter x86_64,$(shell uname -m)),-mfma -mf16c -mpopcnt)

RUNTIME := $(patsubst %.cpp,$(OUT)/%.o,$(wildcard runtime/*.cpp))
KERNELS := $(wildcard $(patsubst %,$(CSRC)/%/*.cu,throughput low_latency internode replicas))
MODULES := $(KERNELS:$(CSRC)/%.cu=$(OUT)/%.so) $(OUT)/litmus.so

# The list of all that is to be loaded, the runtime first.
$(OUT)/libraries: $(OUT)/runtime.so $(MODULES)
	printf '%s\n' $^ > $@

$(OUT)/runtime.so: $(RUNTIME)
	$(CXX) $(LDFLAGS) $^ -lboost_context -o $@

$(OUT)/%.o: %.cpp Makefile
	@mkdir -p $(@D)
	$(CXX) $(CXXFLAGS) -O2 -Wall -c $< -o $@

vpath %.cu $(CSRC)
$(OUT)/%.so: %.cu Makefile
	@mkdir -p $(@D)
	$(CXX) $(CPPFLAGS) $(CXXFLAGS) $(KERNEL_FLAGS) $(LDFLAGS) -include builtins.h -x c++ $< -o $@

-include $(RUNTIME:.o=.d) $(MODULES:.so=.d)
