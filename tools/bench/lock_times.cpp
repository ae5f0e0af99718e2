// A library for LD_PRELOAD, which measures the CPU time that threads spend holding mutexes. On exit
// it writes the seconds of each mutex, one to a line, to the file that LOCK_TIMES names.

#include <dlfcn.h>
#include <pthread.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <ctime>
#include <fstream>

namespace {

/// By the address of the mutex. Two that share a place only make its time too long.
std::array<std::atomic<std::int64_t>, 1021> held_nanoseconds;
thread_local int locks_held = 0;
thread_local std::int64_t held_since = 0;

std::int64_t cpu_nanoseconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

int note_locked(int result) {
  if (locks_held++ == 0) held_since = cpu_nanoseconds();
  return result;
}

/// The time of a mutex includes that of any which were taken inside it.
void note_unlocked(const pthread_mutex_t* mutex) {
  if (--locks_held > 0) return;
  // Reading this clock takes longer than most locks are held, so one reading's cost is taken off.
  const std::int64_t now = cpu_nanoseconds();
  held_nanoseconds[reinterpret_cast<std::uintptr_t>(mutex) % held_nanoseconds.size()] +=
      now - held_since - (cpu_nanoseconds() - now);
}

/// The definition that this library's `function` hides.
template <auto function>
auto hidden(const char* name) {
  static const auto found = reinterpret_cast<decltype(function)>(dlsym(RTLD_NEXT, name));
  return found;
}

[[gnu::destructor]] void report() {
  const char* path = std::getenv("LOCK_TIMES");
  if (!path) return;
  std::ofstream file(path);
  for (const auto& held : held_nanoseconds) file << 1e-9 * static_cast<double>(held.load()) << '\n';
}

}  // namespace

int pthread_mutex_lock(pthread_mutex_t* mutex) noexcept {
  return note_locked(hidden<pthread_mutex_lock>(__func__)(mutex));
}

int pthread_mutex_unlock(pthread_mutex_t* mutex) noexcept {
  note_unlocked(mutex);
  return hidden<pthread_mutex_unlock>(__func__)(mutex);
}

int pthread_cond_wait(pthread_cond_t* cond, pthread_mutex_t* mutex) {
  note_unlocked(mutex);
  return note_locked(hidden<pthread_cond_wait>(__func__)(cond, mutex));
}

int pthread_cond_clockwait(pthread_cond_t* cond, pthread_mutex_t* mutex, clockid_t clock_id,
                           const timespec* abstime) {
  note_unlocked(mutex);
  return note_locked(hidden<pthread_cond_clockwait>(__func__)(cond, mutex, clock_id, abstime));
}
