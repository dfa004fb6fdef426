// The entrance, mostly through the shared library's C interface.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "chanwise/chanwise.h"
#include "chanwise/plan.h"
#include "core/line.h"
#include "plan/problem.h"
#include "plan/random_problem.h"

namespace chanwise::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

constexpr std::array<int64_t, 3> signal{1, 2, 4}, filters{2, 1, 2};
constexpr chanwise_view input{.name = "input", .dtype = CHANWISE_FLOAT32, .rank = 3, .sizes = signal.data()};
constexpr chanwise_view weight{.name = "weight", .dtype = CHANWISE_FLOAT32, .rank = 3, .sizes = filters.data()};

std::shared_ptr<chanwise_problem> problem_of(const char* call, const std::vector<chanwise_view>& views) {
  chanwise_problem* problem = nullptr;
  const chanwise_status status = chanwise_problem_create(call, views.data(), views.size(), &problem);
  EXPECT_EQ(status, problem != nullptr ? CHANWISE_OK : CHANWISE_INVALID_ARGUMENT);
  return {problem, chanwise_problem_destroy};
}

std::shared_ptr<chanwise_plan> plan_of(const char* call, const std::vector<chanwise_view>& views,
                                       const chanwise_options* options = nullptr) {
  chanwise_plan* plan = nullptr;
  EXPECT_EQ(chanwise_plan_create(problem_of(call, views).get(), {}, options, &plan), CHANWISE_OK)
      << chanwise_last_error();
  return {plan, chanwise_plan_destroy};
}

TEST(Entrance, ViewsTakeThePlaceOfTheWordsThatDescribeThem) {
  const std::vector<std::string_view> described = split(
      "input filter multiplier outputs tiles groups bias residual weight_scales labels dtype layout seq_idx sequences "
      "initial_states final_states grad_initial_states slots rows cache_seqlens previous innermost",
      ' ');
  for (std::uint64_t number = 0; number < 1000; ++number) {
    const Problem problem = random_problem(number * random_family_size);
    const std::string line = to_string(problem);
    std::string call;
    for (const std::string_view word : split(line, ' ')) {
      const std::string_view key = split(word, '=')[0];
      const bool is_option = key == "groups" && std::holds_alternative<Correlation>(problem);
      if (is_option || (key.find('.') == std::string::npos && std::ranges::count(described, key) == 0))
        call.append(word).append(" ");
    }
    std::vector<NamedView> views;
    for (const OperandInfo& operand : describe_operands(problem)) {
      if (operand.view) views.push_back({operand.name, *operand.view});
    }
    const Problem made = make_problem(call, views);
    ASSERT_TRUE(made == problem) << line << " became " << to_string(made);
    ASSERT_EQ(hash_of(made), hash_of(problem));
  }
}

TEST(Entrance, ScalesChangeTheHash) {
  const std::string line = "depthwise input=1x2x4 filter=2 ";
  EXPECT_NE(hash_of(parse_problem(line + "gamma=2")), hash_of(parse_problem(line + "gamma=3")));
}

TEST(CInterface, HasTheProjectsVersion) {
  const int version = chanwise_version();
  EXPECT_EQ(join({version / 10000, version / 100 % 100, version % 100}, '.'), PROJECT_VERSION);
}

TEST(CInterface, GivesAResultTheLayoutOfTheInput) {
  constexpr std::array<int64_t, 3> last{8, 1, 2};
  chanwise_view image = input, view{};
  image.strides = last.data();
  const auto problem = problem_of("depthwise", {weight, image});
  ASSERT_EQ(chanwise_problem_view(problem.get(), "output", &view), CHANWISE_OK);
  EXPECT_THAT(std::vector(view.sizes, view.sizes + view.rank), ElementsAre(1, 2, 3));
  EXPECT_THAT(std::vector(view.strides, view.strides + view.rank), ElementsAre(6, 1, 2));
  EXPECT_STREQ(chanwise_problem_line(problem.get()), "depthwise input=1x2x4 filter=2 dtype=float32 layout=last");
  EXPECT_EQ(chanwise_problem_view(problem.get(), "bias", &view), CHANWISE_INVALID_ARGUMENT);
}

TEST(CInterface, RunsAGradientOnTheNamedAlgorithm) {
  constexpr std::array<int64_t, 3> sizes{1, 2, 3};
  const chanwise_options options{.algorithm = "vector_baseline"};
  const auto plan = plan_of("depthwise pass=grad_input input=1x2x4",
                            {weight, {"output", CHANWISE_FLOAT32, 3, sizes.data()}}, &options);
  EXPECT_STREQ(chanwise_plan_algorithm(plan.get()), "vector_baseline");
  std::vector<float> dx(8), w{1, 2, 3, 4}, dy(6, 1);
  const std::vector<chanwise_buffer> buffers{{"output", dy.data()}, {"weight", w.data()}, {"input", dx.data()}};
  ASSERT_EQ(chanwise_plan_run(plan.get(), buffers.data(), 3, nullptr, nullptr), CHANWISE_OK);
  EXPECT_THAT(dx, ElementsAre(1, 3, 3, 2, 3, 7, 7, 4));
}

TEST(CInterface, RunsABatchNorm) {
  const auto plan = plan_of("norm input=1x1x4 activation=relu momentum=0.75 epsilon=3 running_mean=yes", {});
  std::vector<float> x{5, 7, 7, 5}, y(4), moments(4), mean{2}, variance{8};
  const std::vector<chanwise_buffer> buffers{{"input", x.data()},
                                             {"output", y.data()},
                                             {"moments", moments.data()},
                                             {"running_mean", mean.data()},
                                             {"running_var", variance.data()}};
  ASSERT_EQ(chanwise_plan_run(plan.get(), buffers.data(), buffers.size(), nullptr, nullptr), CHANWISE_OK);
  EXPECT_THAT(y, ElementsAre(0, 0.5, 0.5, 0));
  EXPECT_THAT(moments, ElementsAre(6, 0.5, 0.5, -3));
  EXPECT_THAT((std::array{mean[0], variance[0]}), ElementsAre(5, 3));
}

TEST(CInterface, NamesWhatIsWrongWithAProblem) {
  const auto changed = [](auto chanwise_view::* field, auto value) {
    chanwise_view view = weight;
    view.*field = value;
    return view;
  };
  for (const auto& [call, second, cause] : std::vector<std::tuple<const char*, chanwise_view, const char*>>{
           {nullptr, weight, "call is null"},
           {"dephtwise", weight, "starts with its operator"},
           {"depthwise strid=2", weight, "'strid=2': unknown key"},
           {"depthwise input=1x2x5", weight, "the operands say 1x2x4"},
           {"depthwise", input, "input is given twice"},
           {"depthwise", changed(&chanwise_view::name, "w"), "'w': unknown operand"},
           {"depthwise filter=2", changed(&chanwise_view::name, "grad_weight"), "this pass takes no grad_weight"},
           {"depthwise", changed(&chanwise_view::dtype, 256), "weight has no known dtype"},
           {"depthwise", changed(&chanwise_view::dtype, CHANWISE_FLOAT16), "weight has dtype float16"},
           {"depthwise", changed(&chanwise_view::rank, 9), "1 to 8 axes"},
           {"depthwise", changed(&chanwise_view::sizes, nullptr), "sizes is null"},
       }) {
    EXPECT_EQ(problem_of(call, {input, second}), nullptr);
    EXPECT_THAT(chanwise_last_error(), HasSubstr(cause));
  }
}

TEST(CInterface, WritesNothingIfABufferIsWrong) {
  const auto plan = plan_of("depthwise", {input, weight});
  std::vector<float> x(8, 1), y(6, 7);
  for (const auto& [second, cause] :
       std::vector<std::pair<chanwise_buffer, const char*>>{{{"bias", x.data()}, "no operand bias"},
                                                            {{"weight", nullptr}, "weight is null"},
                                                            {{"weight", y.data()}, "share memory"}}) {
    const std::array buffers{chanwise_buffer{"input", x.data()}, second, chanwise_buffer{"output", y.data()}};
    EXPECT_EQ(chanwise_plan_run(plan.get(), buffers.data(), 3, nullptr, nullptr), CHANWISE_INVALID_ARGUMENT);
    EXPECT_THAT(chanwise_last_error(), HasSubstr(cause));
  }
  EXPECT_EQ(y, std::vector<float>(6, 7));
}

TEST(CInterface, PacksAndSplits) {
  constexpr std::array<int64_t, 4> counts{2, 1}, offsets{0, 2, 3, 4};
  chanwise_pack* pack = nullptr;
  ASSERT_EQ(chanwise_pack_create(sizeof(int), counts.data(), offsets.data(), 2, &pack), CHANWISE_OK);
  std::vector<int> first{1, 2}, second{3}, buffer(chanwise_pack_size(pack), 9);
  const std::array<void*, 2> tensors{first.data(), second.data()};
  EXPECT_EQ(chanwise_pack_concat(pack, tensors.data(), buffer.data(), {}, nullptr, nullptr), CHANWISE_OK);
  EXPECT_THAT(buffer, ElementsAre(1, 2, 0, 3));
  buffer[3] = 5;
  EXPECT_EQ(chanwise_pack_split(pack, buffer.data(), tensors.data(), {}, nullptr, nullptr), CHANWISE_OK);
  EXPECT_EQ(second[0], 5);
  chanwise_pack_destroy(pack);
}

}  // namespace
}  // namespace chanwise::testing
