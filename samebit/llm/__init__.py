"""The Python engine: vLLM's classes as one more dialect, over the same three processes."""

from samebit._python.arguments import AsyncEngineArgs as AsyncEngineArgs
from samebit._python.async_llm import AsyncLLM as AsyncLLM
from samebit._python.inputs import RequestOutputKind as RequestOutputKind
from samebit._python.inputs import SamplingParams as SamplingParams
from samebit._python.inputs import TextPrompt as TextPrompt
from samebit._python.inputs import TokensPrompt as TokensPrompt
from samebit._python.llm import LLM as LLM
from samebit._python.outputs import CompletionOutput as CompletionOutput
from samebit._python.outputs import Logprob as Logprob
from samebit._python.outputs import RequestOutput as RequestOutput
from samebit.frontend._sampling import StructuredOutputsParams as StructuredOutputsParams
