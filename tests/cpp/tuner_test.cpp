// The tuner with a made-up clock, its file, and lists of problems.
#include "plan/tuner.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <fstream>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "core/line.h"
#include "harness.h"
#include "plan/choice.h"
#include "runtime/files.h"
#include "runtime_test_support.h"

namespace chanwise::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

class Tuner : public ::testing::Test {
 protected:
  // By this clock the fourth schedule wins.
  Tuned tune_into_file(const Problem& subject) {
    TuningFile file(folder.path(), h100);
    const auto timer = [](std::span<const Schedule> schedules) {
      std::vector<double> times(schedules.size(), 50);
      times.at(3) = 20;
      return times;
    };
    return tune(subject, h100, timer, file);
  }

  // What a new process would choose.
  [[nodiscard]] Choice chosen(const Problem& subject, const Options& options = {}) const {
    return choose(subject, &h100, options, TuningFile(folder.path(), h100).find(subject));
  }

  [[nodiscard]] std::string text() const { return read_file(path, 1 << 20); }
  void write(const std::string& text) const { std::ofstream(path) << text; }
  void edit(const std::string& from, const std::string& to) const {
    std::string edited = text();
    write(edited.replace(edited.find(from), from.size(), to));
  }

  // Reads the file twice, and expects the estimate's choice and one warning.
  void expect_fallback(const std::string& warning) const {
    const std::string printed = stderr_of([&] {
      EXPECT_EQ(chosen(problem).schedule.label, estimated);
      EXPECT_EQ(chosen(problem).schedule.label, estimated);
    });
    EXPECT_THAT(printed, HasSubstr(warning));
    EXPECT_EQ(std::ranges::count(printed, '\n'), 1);
  }

  ScratchFolder folder;
  std::filesystem::path path = TuningFile(folder.path(), h100).path();
  Problem problem = parse_depthwise("input=16x8x32x32 filter=31x31 padding=15 dtype=float16");
  Problem other = parse_depthwise("input=16x8x28x28 filter=27x27 padding=13 dtype=float16");
  std::string estimated = choose(problem, &h100, {}).schedule.label;
};

TEST_F(Tuner, TheWinnerIsSavedAndChosen) {
  const Tuned tuned = tune_into_file(problem);
  EXPECT_EQ(tuned.time_us, 20);
  EXPECT_EQ(tuned.untuned_us, 50);
  EXPECT_NE(tuned.schedule, estimated);
  EXPECT_EQ(chosen(problem).schedule.label, tuned.schedule);
  EXPECT_EQ(text(), "chanwise-tuning 1\ncard H100 sm_90 x132\n" + to_string(problem) + " -> " + tuned.algorithm + " [" +
                        tuned.schedule + "] 20.0 us\n");
}

TEST_F(Tuner, AWinnerBeatsTheEstimateButNotTheCallersOptions) {
  TuningFile(folder.path(), h100).store(problem, {.algorithm = "general"});
  EXPECT_EQ(chosen(problem).algorithm, "general");
  EXPECT_EQ(chosen(problem, {.algorithm = "banded"}).algorithm, "banded");
  EXPECT_EQ(tune_into_file(problem).algorithm, "banded");
  EXPECT_NE(chosen(problem, {.batch_invariant = true}).algorithm, "banded");
}

TEST_F(Tuner, AWriterKeepsWhatOthersHaveSavedSinceItStarted) {
  TuningFile early(folder.path(), h100);
  const Tuned tuned = tune_into_file(problem);
  write(text() + "unknown size=1 -> future [] 1.0 us\r\n");
  early.store(other, {.algorithm = "general"});
  EXPECT_EQ(chosen(problem).schedule.label, tuned.schedule);
  EXPECT_EQ(chosen(other).algorithm, "general");
  EXPECT_THAT(text(), HasSubstr("unknown size=1 -> future [] 1.0 us\n"));
}

// Each has an object of its own, as processes do.
TEST_F(Tuner, WritersThatSaveAtOnceLoseNothing) {
  const auto problem_of = [](int index) { return parse_problem("pad padding=1 input=" + std::to_string(1 + index)); };
  std::vector<std::jthread> writers;
  for (int writer = 0; writer < 4; ++writer) {
    writers.emplace_back([&, writer] {
      TuningFile file(folder.path(), h100);
      for (int index = writer; index < 40; index += 4) file.store(problem_of(index), {.algorithm = "gather"});
    });
  }
  writers.clear();
  const TuningFile file(folder.path(), h100);
  for (int index = 0; index < 40; ++index) EXPECT_TRUE(file.find(problem_of(index))) << index;
}

TEST_F(Tuner, AScheduleThatIsGoneSilentlyYieldsToTheEstimate) {
  for (const Winner& gone : {Winner{.algorithm = "banded", .label = "gone"}, Winner{.algorithm = "gone"}}) {
    TuningFile(folder.path(), h100).store(problem, gone);
    EXPECT_EQ(stderr_of([&] { EXPECT_EQ(chosen(problem).schedule.label, estimated); }), "");
  }
}

TEST_F(Tuner, AFileThatIsCutShortLosesOnlyItsLastEntry) {
  const Tuned kept = tune_into_file(other);
  tune_into_file(problem);
  write(text().substr(0, text().size() - 20));
  expect_fallback("damaged at line 4");
  EXPECT_EQ(chosen(other).schedule.label, kept.schedule);
}

TEST_F(Tuner, TuningSetsAFileOfRubbishAside) {
  tune_into_file(problem);
  const std::string rubbish("\0\xff\n\n", 4);
  write(rubbish);
  expect_fallback("damaged");
  const Tuned tuned = tune_into_file(problem);
  EXPECT_EQ(chosen(problem).schedule.label, tuned.schedule);
  EXPECT_EQ(read_file(path.string() + ".damaged", text_limit), rubbish);
}

TEST_F(Tuner, AFileThatIsTooLargeIsNeitherReadNorOverwritten) {
  tune_into_file(problem);
  std::filesystem::resize_file(path, text_limit + 1);
  expect_fallback("more than 64 MiB");
  EXPECT_THAT([&] { tune_into_file(other); }, ThrowsMessage<std::runtime_error>(HasSubstr("more than 64 MiB")));
  EXPECT_EQ(std::filesystem::file_size(path), text_limit + 1);
}

TEST_F(Tuner, ANewerFileIsNeitherUsedNorOverwritten) {
  tune_into_file(problem);
  edit("tuning 1", "tuning 2");
  const std::string before = text();
  expect_fallback("newer release");
  EXPECT_THAT([&] { tune_into_file(problem); }, ThrowsMessage<std::runtime_error>(HasSubstr("newer release")));
  EXPECT_EQ(text(), before);
}

TEST_F(Tuner, AnotherCardsFileIsNotUsed) {
  tune_into_file(problem);
  edit("x132", "x114");
  expect_fallback("another card (H100 sm_90 x114)");
}

TEST_F(Tuner, AFolderThatCannotBeMadeIsAnError) {
  std::ofstream(path.parent_path()) << "in the way";
  EXPECT_THAT([&] { tune_into_file(problem); }, ThrowsMessage<std::runtime_error>(HasSubstr("CHANWISE_CACHE_DIR")));
}

TEST(UsedProblems, AreListedOnceWhateverTheirOptions) {
  const Problem problem = parse_depthwise("input=1x7x11 filter=5 dilation=2");
  const Plan plain(problem, Device::cpu());
  const Plan named(problem, Device::cpu(), {.algorithm = "reference"});
  EXPECT_EQ(std::ranges::count(used_problems(Device::cpu()), problem), 1);
  EXPECT_EQ(std::ranges::count(used_problems(Device::cuda()), problem), 0);
}

std::vector<std::string> lines_in(std::string_view text) {
  std::vector<std::string> lines;
  for (const Problem& problem : parse_problems(text)) lines.push_back(to_string(problem));
  return lines;
}

TEST(ProblemList, IsReadAsEditorsSaveIt) {
  EXPECT_THAT(
      lines_in("\xEF\xBB\xBF# layers\r\n\r\n  depthwise input=1x2x9\tfilter=3 bias=yes activation=relu # stem\r\n"
               "depthwise pass=grad_input input=1x2x9 filter=3"),
      ElementsAre("depthwise input=1x2x9 filter=3 bias=yes activation=relu dtype=float32",
                  "depthwise pass=grad_input input=1x2x9 filter=3 dtype=float32",
                  "depthwise pass=grad_weight input=1x2x9 filter=3 bias=yes dtype=float32",
                  "depthwise pass=backward input=1x2x9 filter=3 bias=yes dtype=float32"));
}

TEST(ProblemList, ALineStandsForThePassesThatTrainingRuns) {
  EXPECT_EQ(lines_in("depthwise input=1x2x9x9 filter=7x7 # from chanwise: the log").size(), 3);
  EXPECT_THAT(lines_in("causal input=1x2x9 filter=3"),
              ElementsAre("causal input=1x2x9 filter=3 dtype=float32",
                          "causal pass=backward input=1x2x9 filter=3 dtype=float32"));
}

TEST(ProblemList, ALogGivesJustTheProblemsThatRan) {
  EXPECT_THAT(lines_in("epoch 1 input=3\ndepthwise layers: 12\n[rank0]: chanwise: depthwise input=1x2x9 filter=3 "
                       "dtype=float16 -> general\n"
                       "chanwise: compiled general_filter in 0.31 s\n"
                       "[rank1]: chanwise: depthwise input=1x2x9 filter=3 dtype=float16 -> general\n"),
              ElementsAre("depthwise input=1x2x9 filter=3 dtype=float16"));
}

TEST(ProblemList, AnErrorNamesItsLine) {
  EXPECT_THAT([] { parse_problems("# layers\n\ndepthwise input=1x2x9 filter=3 strde=2\n"); },
              ThrowsMessage<InvalidArgument>(HasSubstr("line 3: 'strde=2'")));
}

}  // namespace
}  // namespace chanwise::testing
