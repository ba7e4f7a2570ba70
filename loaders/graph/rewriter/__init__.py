"""Pattern matching and rewriting: one matcher, three notations for patterns, and one driver that applies rules."""

from typing import TYPE_CHECKING

from onnxchain import _lazy

if TYPE_CHECKING:
    from onnxchain.loaders.graph.rewriter.dag_pattern import (
        DagPattern as DagPattern,
        InvalidPatternError as InvalidPatternError,
        PatternDefinition as PatternDefinition,
        PatternMapping as PatternMapping,
        PatternPart as PatternPart,
        View as View,
        identity_view as identity_view,
    )
    from onnxchain.loaders.graph.rewriter.driver import RewriteDriver as RewriteDriver
    from onnxchain.loaders.graph.rewriter.matcher import Match as Match, Matcher as Matcher
    from onnxchain.loaders.graph.rewriter.pattern import COMMUTATIVE as COMMUTATIVE, is_constant as is_constant
    from onnxchain.loaders.graph.rewriter.pattern_rule import replace_matches as replace_matches
    from onnxchain.loaders.graph.rewriter.text_pattern import TextPattern as TextPattern
    from onnxchain.loaders.graph.rewriter.text_replacement import TextReplacement as TextReplacement
    from onnxchain.loaders.graph.rewriter.text_syntax import parse_snippet as parse_snippet
    from onnxchain.loaders.graph.rewriter.tree_pattern import (
        GraphMatcher as GraphMatcher,
        MatchResult as MatchResult,
        OpTypePattern as OpTypePattern,
        Tree as Tree,
    )
else:
    __getattr__, __dir__ = _lazy.attach(__name__)
