// Staying beneath the roots.

#include <fcntl.h>
#include <sys/stat.h>

#include <cstdio>

#include "common/format/file.h"
#include "tests/format/files.h"

namespace gpumemd::format {
namespace {

class Roots : public WithRoot {
 protected:
  Roots() {
    Write("sub/in", SafetensorsOf({{"w", "inside"}}));
    Write("../out/in", SafetensorsOf({{"w", "secret"}}));
  }
};

TEST_F(Roots, PathsAndLinksThatStayInsideLoad) {
  Link("relative", "sub/../sub/in");
  Link("absolute", root / "sub/in");
  Link("folder", root / "sub");
  Link("around", "../root/relative");
  for (const char* path :
       {"sub/in", "./sub//in", "relative", "absolute", "folder/in", "around", "folder/../sub/in"}) {
    EXPECT_EQ(Summary(Open(path)), "w=inside ") << path;
    EXPECT_EQ(Summary(Open(root / path)), "w=inside ") << path;
  }
}

TEST_F(Roots, NoErrorTellsWhatIsOutside) {
  Link("relative", "../out/in");
  Link("absolute", top / "out/in");
  Link("folder", top / "out");
  Link("through", "../out/../root/sub/in");
  Write("up.json", R"({"weight_map": {"w": "../out/in"}})");
  Write("absolute.json", fmt::format(R"({{"weight_map": {{"w": "{}/out/in"}}}})", top.string()));
  Write("../root2/in", SafetensorsOf({{"w", "secret"}}));
  const auto refusals = [this] {
    std::string messages;
    for (const fs::path& path : std::vector<fs::path>{
             "relative", "absolute", "folder/in", "through", "up.json", "absolute.json",
             "../out/in", "sub/../../out/in", "..", top / "out/in", top / "root2/in", top, "/"}) {
      const absl::Status status = Open(path).status();
      EXPECT_FAILS(kPermissionDenied, "outside the model roots", status) << path;
      messages += MessageOf(status);
    }
    return messages;
  };
  const std::string while_there = refusals();
  fs::remove_all(top / "out");
  fs::remove_all(top / "root2");
  EXPECT_EQ(refusals(), while_there);
}

TEST_F(Roots, EachRootIsTriedAndLinksMayJoinThem) {
  Link("across", top / "out/in");
  Link("../alias", "out");
  const FileTree tree = FileTree::Beneath({top / "missing", root, top / "alias/"});
  for (const fs::path& path :
       std::vector<fs::path>{"in", "across", top / "alias/in", top / "out/in"}) {
    EXPECT_EQ(Summary(Checkpoint::Open(tree, path.string())), "w=secret ") << path;
  }
  EXPECT_FAILS(kUnknownFile, "alias/nothing\": No such file", Checkpoint::Open(tree, "nothing"));
  const FileTree nested = FileTree::Beneath({root / "sub", top});
  EXPECT_EQ(Summary(Checkpoint::Open(nested, "../../out/in")), "w=secret ");
}

TEST_F(Roots, WithoutAnyTheErrorSaysWhatToDo) {
  for (const FileTree& tree : {FileTree::Beneath({}), FileTree::Beneath({""})}) {
    EXPECT_FAILS(kPermissionDenied, "--model-root DIR, or load with --upload", tree.Find("x"));
  }
}

TEST_F(Roots, AnywhereStartsAtTheWorkingDirectory) {
  const fs::path path = fs::relative(top / "out/in");
  EXPECT_EQ(Summary(Checkpoint::Open(FileTree::Anywhere(), path.string())), "w=secret ");
  EXPECT_FAILS(kBadFile, "it is a device", Checkpoint::Open(FileTree::Anywhere(), "/dev/null"));
}

TEST_F(Roots, AFifoIsRefusedWithoutWaitingForAWriter) {
  ASSERT_EQ(::mkfifo((root / "sub/model.safetensors").c_str(), 0600), 0);
  EXPECT_FAILS(kBadFile, "it is a FIFO, not a regular file", Open("sub"));
}

TEST_F(Roots, OddPathsFailCleanly) {
  Link("loop", "loop");
  EXPECT_FAILS(kUnknownFile, "Too many levels", Open("loop"));
  EXPECT_FAILS(kUnknownFile, "empty", Open(""));
  EXPECT_FAILS(kUnknownFile, "Not a directory", Open("sub/in/"));
  EXPECT_FAILS(kUnknownFile, "Not a directory", Open("sub/in/../in"));
  EXPECT_FAILS(kUnknownFile, "No such file", Open(std::string("sub/in\0x", 8)));
  EXPECT_FAILS(kUnknownFile, "too long", Open(std::string(100'000, 'x')));
}

TEST_F(Roots, AnEntryStaysWhatItWasWhenFound) {
  const Entry found = Must(FileTree::Beneath({root}).Find("sub/in"));
  fs::rename(root / "sub", root / "moved");
  Link("sub", top / "out");
  for (const Entry& entry : {found, Must(found->Find("in"))}) {
    const OpenFile file = Must(entry->Open());
    EXPECT_TRUE(Must(file->Read(0, file->size())).ends_with("inside"));
  }
}

TEST_F(Roots, SwappingAFolderForALinkNeverLeadsOutside) {
  Link("other", top / "out");
  const auto exchange = [from = root / "sub", to = root / "other"] {
    return ::renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), RENAME_EXCHANGE);
  };
  if (exchange() != 0) GTEST_SKIP() << "this file system cannot exchange two names";
  const std::jthread swapper([&exchange](const std::stop_token& stop) {
    while (!stop.stop_requested()) exchange();
  });
  int loaded = 0;
  int refused = 0;
  while (loaded < 300 || refused < 300) {
    const auto checkpoint = Open("sub/in");
    if (checkpoint.ok()) {
      ASSERT_EQ(Summary(checkpoint), "w=inside ");
    } else {
      ASSERT_EQ(ReasonOf(checkpoint.status()), Reason::kPermissionDenied);
    }
    ++(checkpoint.ok() ? loaded : refused);
  }
}

}  // namespace
}  // namespace gpumemd::format
