// Turning the views of encoded weights into jobs.
//
// A weight gives two tensors, its codes and its scales, which may lie far apart in their file. One
// job gives both. But where bytes must come in order there is a job for each, because holding the
// one until the other's turn would take memory without bound.
//
// A scale that covers more than a worker holds at once needs a survey of the whole weight first.
// That is a job too, which comes just before the others in the list.
#pragma once

#include <unordered_map>

#include "engine/budget.h"
#include "engine/job.h"

namespace unquant::encode {

struct Work;

/// It must outlive its jobs' run.
class JobMaker {
 public:
  JobMaker(const Budget& budget, bool in_order);
  JobMaker(const JobMaker&) = delete;
  JobMaker& operator=(const JobMaker&) = delete;
  ~JobMaker();

  /// Adds whatever jobs it takes to give the whole of a view. Lists are filled one after another.
  void add(const ViewRange& output, JobList& list);

 private:
  Work& work_on(const Encoding& weight);
  void add_surveys(Work& work, JobList& list);

  const Budget& budget_;
  bool in_order_;
  std::unordered_map<const Encoding*, std::unique_ptr<Work>> works_;
  const Work* latest_ = nullptr;
};

}  // namespace unquant::encode
