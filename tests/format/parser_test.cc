// Headers, well-formed and not.

#include "common/format/file_kind.h"
#include "common/format/npy.h"
#include "common/format/safetensors.h"
#include "common/format/shard_index.h"
#include "tests/format/files.h"

namespace gpumemd::format {
namespace {

using Shape = std::vector<std::int64_t>;

class Memory final : public Source {
 public:
  explicit Memory(std::string bytes) : bytes_(std::move(bytes)) {}

  std::uint64_t size() const override { return bytes_.size(); }
  StatusOr<std::string> Read(std::uint64_t offset, std::size_t size) const override {
    EXPECT_LE(offset + size, bytes_.size());
    return bytes_.substr(offset, size);
  }

 private:
  std::string bytes_;
};

StatusOr<Header> Parse(const std::string& json, std::size_t data_bytes = 0) {
  return ReadSafetensorsHeader(Memory(Safetensors(json, std::string(data_bytes, 'x'))));
}

std::string Item(const std::string& name, const std::string& dtype, const std::string& shape,
                 const std::string& offsets) {
  return fmt::format(R"("{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{}]}})", name, dtype,
                     shape, offsets);
}

StatusOr<Header> ParseOne(const std::string& dtype, const std::string& shape,
                          const std::string& offsets, std::size_t data_bytes = 0) {
  return Parse('{' + Item("w", dtype, shape, offsets) + '}', data_bytes);
}

TEST(Safetensors, TakesAnyOrderPaddingAndUnknownFields) {
  const Header header = Must(Parse(R"( {
      "late": {"data_offsets": [3, 7], "x": {"y": [1.5e3, null, true]}, "shape": [], "dtype": "F32"},
      "__metadata__": {"k": "v"},
      "\u00e9\ud83d\ude00\n\u0000/": {"dtype": "U8", "shape": [3], "data_offsets": [0, 3]}}   )",
                                   7));
  ASSERT_EQ(header.tensors.size(), 2);
  EXPECT_EQ(header.tensors[0].name, std::string("é😀\n\0/", 9));
  EXPECT_EQ(header.tensors[1].layout.shape(), Shape{});
  EXPECT_EQ(header.tensors[1].layout.begin_byte(), header.size_bytes + 3);
  EXPECT_EQ(header.metadata, (Metadata{{"k", "v"}}));
}

TEST(Safetensors, MayHoldNothing) {
  for (const char* json : {"{}", R"({"__metadata__":null})", R"({"__metadata__":{}})"}) {
    const Header header = Must(Parse(json));
    EXPECT_TRUE(header.tensors.empty() && header.metadata.empty()) << json;
  }
}

TEST(Safetensors, EmptyTensorsMayShareOffsets) {
  const std::string json = '{' + Item("a", "U8", "2", "0,2") + ',' + Item("b", "F32", "0", "0,0") +
                           ',' + Item("c", "U8", "3,0", "0,0") + ',' + Item("d", "U8", "0", "2,2");
  EXPECT_EQ(Must(Parse(json + '}', 2)).tensors.size(), 4);
}

TEST(Safetensors, KnowsEveryDtypeAndItsWidth) {
  const std::map<int, std::vector<std::string>> by_bits = {
      {4, {"F4"}},
      {6, {"F6_E2M3", "F6_E3M2"}},
      {8, {"BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F8_E8M0"}},
      {16, {"U16", "I16", "F16", "BF16"}},
      {32, {"U32", "I32", "F32"}},
      {64, {"U64", "I64", "F64", "C64"}}};
  for (const auto& [bits, names] : by_bits) {
    for (const std::string& name : names) {
      const Header header = Must(ParseOne(name, "2,4", fmt::format("0,{}", bits), bits));
      EXPECT_EQ(DtypeName(header.tensors.at(0).layout.dtype()), name);
    }
  }
  EXPECT_FAILS(kBadFile, "whole bytes", ParseOne("F4", "3", "0,2", 2));
  EXPECT_FAILS(kBadFile, R"(tensor "w": dtype: "F128" is not a dtype)",
               ParseOne("F128", "", "0,0"));
}

TEST(Safetensors, RefusesHolesOverlapsAndWrongSizes) {
  const std::string first = '{' + Item("a", "U8", "2", "0,2") + ',';
  EXPECT_FAILS(kBadFile, R"(hole of 1 bytes before tensor "b")",
               Parse(first + Item("b", "U8", "2", "3,5") + '}', 5));
  EXPECT_FAILS(kBadFile, R"("a" and "b" overlap)",
               Parse(first + Item("b", "U8", "2", "1,3") + '}', 3));
  EXPECT_FAILS(kBadFile, "3 trailing bytes", ParseOne("U8", "2", "0,2", 5));
  EXPECT_FAILS(kBadFile, "truncated", ParseOne("U8", "2", "0,2", 1));
  EXPECT_FAILS(kBadFile, "takes 8 bytes, but its data_offsets span 2",
               ParseOne("F32", "2", "0,2", 2));
  EXPECT_FAILS(kBadFile, "in order", ParseOne("U8", "2", "2,0", 2));
  EXPECT_FAILS(kBadFile, "no shape", Parse(R"({"w":{"dtype":"U8","data_offsets":[0,0]}})"));
}

TEST(Safetensors, RefusesNumbersThatWrapOrAreNotWhole) {
  for (const char* shape : {"-1", "1.0", "1e0", "18446744073709551616", "\"1\""}) {
    EXPECT_FAILS(kBadFile, "expected a whole number", ParseOne("U8", shape, "0,1", 1)) << shape;
  }
  EXPECT_FAILS(kBadFile, "too large", ParseOne("U8", "4294967296,4294967296", "0,0"));
  EXPECT_FAILS(kBadFile, "too large", ParseOne("U8", "1", "18446744073709551615,0"));
  EXPECT_FAILS(kBadFile, "overflow",
               ParseOne("U8", "1", "9223372036854775806,9223372036854775807"));
}

TEST(Safetensors, RefusesRepeatedKeys) {
  const std::string item = Item("w", "U8", "0", "0,0");
  EXPECT_FAILS(kBadFile, R"("w" is given twice)", Parse('{' + item + ',' + item + '}'));
  EXPECT_FAILS(kBadFile, "shape is given twice", Parse(R"({"w":{"shape":[],"shape":[1]}})"));
  EXPECT_FAILS(kBadFile, R"("k" is given twice)",
               Parse(R"({"__metadata__":{"k":"","\u006b":""}})"));
}

TEST(Safetensors, RefusesWhatIsNotJsonOrNotUtf8) {
  for (const char* name : {"\xff", "\xc0\x80", "\\ud800", "\\udc00x"}) {
    EXPECT_FAILS(kBadFile, "not UTF-8", Parse('{' + Item(name, "U8", "0", "0,0") + '}'));
  }
  EXPECT_FAILS(kBadFile, "expected nothing more at byte 2", Parse(std::string("{}\0x", 4)));
  EXPECT_FAILS(kBadFile, "expected an object", Parse("[]"));
  EXPECT_FAILS(kBadFile, "expected a string", Parse(R"({"__metadata__":{"k":1}})"));
}

TEST(Safetensors, BoundsWhatAHostileHeaderCosts) {
  EXPECT_FAILS(kBadFile, "nested more than", Parse(R"({"w":{"x":)" + std::string(1'000'000, '[')));
  std::string shape = "1";
  for (int i = 0; i < 64; ++i) shape += ",1";
  EXPECT_FAILS(kBadFile, "more than 64", ParseOne("U8", shape, "0,1", 1));
  std::string metadata = R"({"__metadata__":{)";
  for (std::size_t i = 0; i <= kMaxMetadataEntries; ++i) metadata += fmt::format(R"("{}":"",)", i);
  EXPECT_FAILS(kBadFile, "more than 65536 entries", Parse(metadata));
  EXPECT_LT(Parse("{\"" + std::string(1'000'000, 'n') + "\":x").status().message().size(), 400);
}

TEST(Safetensors, TakesAHeaderOfTheLargestSizeAndNoMore) {
  std::string json = "{}";
  json.resize(kMaxHeaderBytes, ' ');
  EXPECT_OK(Parse(json));
  EXPECT_FAILS(kBadFile, "100000001 bytes", Parse(json + ' '));
}

TEST(Safetensors, EveryPrefixOfAFileIsCalledTruncated) {
  const std::string file = SafetensorsOf({{"a", "123"}, {"b", "45"}});
  for (std::size_t size = 0; size < file.size(); ++size) {
    EXPECT_FAILS(kBadFile, "truncated", ReadSafetensorsHeader(Memory(file.substr(0, size))));
  }
}

TEST(Safetensors, WritesOnlyWhatTheFormatHas) {
  const auto write = [](const char* name, Dtype dtype) {
    const std::vector<StoredTensor> tensors = {{name, Must(LayoutBuilder::Make(dtype, {1}))}};
    return MakeSafetensorsHeader(tensors, {});
  };
  const std::string header = Must(write("a\"\\\n", Dtype::kU8));
  EXPECT_EQ(header.size() % 8, 0);
  EXPECT_EQ(Must(ReadSafetensorsHeader(Memory(header + 'x'))).tensors.at(0).name, "a\"\\\n");
  EXPECT_FAILS(kUnsupported, "C128", write("w", Dtype::kC128));
  EXPECT_FAILS(kUnsupported, "__metadata__", write("__metadata__", Dtype::kU8));
}

StatusOr<Header> ParseNpy(const std::string& descr, const std::string& shape,
                          std::size_t data_bytes = 0) {
  const std::string dict =
      fmt::format("{{'descr': {}, 'fortran_order': False, 'shape': {}, }}\n", descr, shape);
  return ReadNpyHeader(Memory(Npy(dict, std::string(data_bytes, 'x'))));
}

TEST(Npy, TakesEveryVersionAndKeysInAnyOrder) {
  const std::string dict = R"({"shape":(2L,3,4) , u'fortran_order':True,'descr':'<u2'}  )";
  for (const char version : {'\1', '\2', '\3'}) {
    const Header header = Must(ReadNpyHeader(Memory(Npy(dict, std::string(48, 'x'), version))));
    EXPECT_EQ(header.tensors.at(0).layout.shape(), (Shape{2, 3, 4}));
    EXPECT_EQ(header.tensors.at(0).layout.strides(), (Shape{1, 2, 6}));
  }
  EXPECT_FAILS(kBadFile, "unknown version 4.0", ReadNpyHeader(Memory(Npy(dict, "", 4))));
}

TEST(Npy, TakesScalarsAndEmptyArrays) {
  EXPECT_EQ(Must(ParseNpy("'<f8'", "()", 8)).tensors.at(0).layout.shape(), Shape{});
  EXPECT_EQ(Must(ParseNpy("'|b1'", "(5, 0)")).tensors.at(0).layout.size_bytes(), 0);
}

TEST(Npy, NamesWhatItRefuses) {
  EXPECT_FAILS(kBadFile, "object arrays", ParseNpy("'|O'", "(1,)", 8));
  EXPECT_FAILS(kBadFile, "structured", ParseNpy("[('a', '<f4')]", "(1,)", 4));
  EXPECT_FAILS(kBadFile, "<U3", ParseNpy("'<U3'", "(1,)", 12));
  EXPECT_FAILS(kBadFile, "truncated", ParseNpy("'<f4'", "(2,)", 7));
  EXPECT_FAILS(kBadFile, "1 trailing", ParseNpy("'<f4'", "(2,)", 9));
  EXPECT_FAILS(kBadFile, "an extent", ParseNpy("'<f4'", "(-1,)"));
  EXPECT_FAILS(kBadFile, "too large", ParseNpy("'<f4'", "(4294967296, 4294967296)"));
  EXPECT_FAILS(kBadFile, "repeated key", ParseNpy("'<f4'", "(), 'shape': ()"));
  EXPECT_FAILS(kBadFile, "lacks", ReadNpyHeader(Memory(Npy("{'descr': '<f4'}"))));
  EXPECT_FAILS(kUnsupported, "BF16", MakeNpyHeader(Must(LayoutBuilder::Make(Dtype::kBF16, {1}))));
}

TEST(ShardIndex, RefusesWhatIsAmbiguousOrEndless) {
  const auto parse = [](const std::string& json) { return ReadShardIndex(Memory(json)); };
  EXPECT_FAILS(kBadFile, "no weight_map", parse(R"({"model_type": "gpt2"})"));
  EXPECT_FAILS(kBadFile, R"("a" is given twice)", parse(R"({"weight_map":{"a":"1","a":"2"}})"));
  EXPECT_FAILS(kBadFile, "found its end", parse(R"({"weight_map":{"a":"1")"));
  std::string many = R"({"weight_map":{)";
  for (std::size_t i = 0; i <= kMaxShards; ++i) many += fmt::format(R"("{0}":"{0}",)", i);
  EXPECT_FAILS(kBadFile, "4096 shards", parse(many));
}

TEST(ShardIndex, TakesAByteOrderMarkAndPythonsNumbers) {
  const Memory file(
      "\xEF\xBB\xBF\r\n{\"metadata\": [NaN, -Infinity],\r\n\"weight_map\": {\"a\": \"1\"}}\r\n");
  EXPECT_EQ(Must(KindOf(file)), FileKind::kShardIndex);
  EXPECT_EQ(Must(ReadShardIndex(file)), (ShardIndex{{"1", {"a"}}}));
  EXPECT_FAILS(kBadFile, "expected a value", Parse(R"({"w":{"x":NaN}})"));
}

TEST(FileKind, NamesWhatIsMistakenForACheckpoint) {
  const auto kind = [](const std::string& bytes) { return KindOf(Memory(bytes)); };
  EXPECT_FAILS(kBadFile, "git lfs pull", kind("version https://git-lfs.github.com/spec/v1\noid"));
  EXPECT_FAILS(kBadFile, "pickle", kind(std::string("PK\3\4\0\0\0\0\0\0", 10)));
  EXPECT_FAILS(kBadFile, "pickle", kind(std::string("\x80\x04\x95\x02\0\0\0\0\0\0\0}.", 13)));
  EXPECT_EQ(Must(kind(std::string("GGUF\3\0\0\0", 8))), FileKind::kGguf);
  EXPECT_FAILS(kBadFile, "web page", kind("<!DOCTYPE html>"));
  EXPECT_FAILS(kBadFile, "empty", kind(""));
  EXPECT_FAILS(kBadFile, "did not finish", kind(std::string(100, '\0')));
  EXPECT_FAILS(kBadFile, R"(begins with "Entry not found")", kind("Entry not found"));
}

TEST(FileKind, IsNotMisledByAHeadersLength) {
  for (const std::size_t length : {0x7B, 0x0280, 0x0480, 0x213C}) {  // "{", two pickles and "<!".
    const Memory file(Safetensors("{}" + std::string(length - 2, ' ')));
    EXPECT_EQ(Must(KindOf(file)), FileKind::kSafetensors);
  }
}

}  // namespace
}  // namespace gpumemd::format
