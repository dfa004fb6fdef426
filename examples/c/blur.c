/* Blurs the three channels of an image on the CPU. docs/c/c.md has the commands that build it. */
#include <chanwise/chanwise.h>
#include <stdio.h>
#include <stdlib.h>

enum { CHANNELS = 3, SIDE = 32, TAPS = 3 };

static void check(chanwise_status status) {
  if (status == CHANWISE_OK) return;
  fprintf(stderr, "chanwise: %s\n", chanwise_last_error());
  exit(EXIT_FAILURE);
}

static float* filled(const chanwise_problem* problem, const char* name, float value) {
  chanwise_view view;
  check(chanwise_problem_view(problem, name, &view));
  size_t count = 1;
  for (int axis = 0; axis < view.rank; ++axis) count *= (size_t)view.sizes[axis];
  float* data = malloc(count * sizeof(float));
  if (data == NULL) exit(EXIT_FAILURE);
  for (size_t index = 0; index < count; ++index) data[index] = value;
  return data;
}

int main(void) {
  const int64_t image[] = {1, CHANNELS, SIDE, SIDE}, filters[] = {CHANNELS, 1, TAPS, TAPS};
  const chanwise_view views[] = {{.name = "input", .dtype = CHANWISE_FLOAT32, .rank = 4, .sizes = image},
                                 {.name = "weight", .dtype = CHANWISE_FLOAT32, .rank = 4, .sizes = filters}};
  chanwise_problem* problem;
  check(chanwise_problem_create("depthwise stride=2 padding=1", views, 2, &problem));
  chanwise_plan* plan;
  check(chanwise_plan_create(problem, (chanwise_device){.kind = CHANWISE_CPU}, NULL, &plan));

  float* x = filled(problem, "input", 9);
  float* w = filled(problem, "weight", 1.0F / (TAPS * TAPS));
  float* y = filled(problem, "output", 0);
  void* workspace = malloc(chanwise_plan_workspace_bytes(plan));
  const chanwise_buffer buffers[] = {{"input", x}, {"weight", w}, {"output", y}};
  check(chanwise_plan_run(plan, buffers, 3, workspace, NULL));
  printf("%s ran on %s\n", chanwise_problem_line(problem), chanwise_plan_algorithm(plan));
  printf("corner %g, edge %g, inside %g\n", y[0], y[1], y[SIDE / 2 + 1]); /* 4, 6 and 9 */

  free(workspace);
  free(y);
  free(w);
  free(x);
  chanwise_plan_destroy(plan);
  chanwise_problem_destroy(problem);
  return EXIT_SUCCESS;
}
